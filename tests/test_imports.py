"""Which package may import which. docs/architecture.md draws the same order."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"h5store": "h5store", "preprocess": "h5store.preprocess", "loaders": "h5store.loaders"}
# A package may import only those of earlier lines.
LAYERS = [
    ["errors", "hashing"],
    ["urls", "file_names"],
    ["validation"],
    ["core"],
    ["format"],
    ["kernel"],
    ["display", "storage", "order"],
    ["packing", "source"],
    ["tokenizer"],
    ["shards", "views"],
    ["interop"],
    ["opening"],
    ["converting"],
    ["inspection", "modelzoo"],
    ["batching", "preprocess"],
    ["loading"],
    ["numpy", "loaders"],
    ["cli"],
    ["", "__main__"],
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names}


def parsed_modules():
    modules = {}
    for folder, package in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            modules[".".join([package, *parts]).removesuffix(".__init__")] = ast.parse(
                path.read_text()
            )
    return modules


MODULES = parsed_modules()


def imports(module):
    """Yield each imported module and name, also from inside functions."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner, "") if inner in MODULES else (node.module, alias.name)


GRAPH = {module: {name for name, _ in imports(module) if name in MODULES} for module in MODULES}


def package_of(module):
    if module.startswith("h5store.interop") and module.endswith(("converting", "exporting")):
        return "converting"  # these open what they are given
    return [*module.split("."), ""][1]


def test_a_package_imports_only_those_below_it():
    wrong = [
        (module, imported)
        for module, targets in GRAPH.items()
        for imported in targets
        if package_of(module) != package_of(imported)
        and LAYER_OF[package_of(imported)] >= LAYER_OF[package_of(module)]
    ]
    assert sorted(wrong) == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_nothing_below_the_loaders_imports_torch():
    users = {m for m in MODULES for name, _ in imports(m) if name.split(".")[0] == "torch"}
    assert {package_of(module) for module in users} <= {"loaders", "cli"}


def test_no_module_imports_anothers_private_name():
    private = [
        (module, source, name)
        for module in MODULES
        for source, name in imports(module)
        if source in MODULES and name.startswith("_")
    ]
    assert private == []


def test_no_folder_holds_more_than_twenty_files():
    files = Counter(path.parent for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    assert {folder: count for folder, count in files.items() if count > 20} == {}
