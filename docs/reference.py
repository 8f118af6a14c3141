"""Write reference.md from the public names and the command's flags. Run `make reference`."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from h5store import cli

PAGE = Path(__file__).with_suffix(".md")
MODULES = [
    "h5store",
    "h5store.preprocess",
    "h5store.loaders",
    "h5store.loaders.huggingface",
    "h5store.loaders.lightning",
    "h5store.numpy",
    "h5store.modelzoo",
]
# These methods are there for h5store itself, or for other libraries to call.
_HOOKS = {
    "assignment",
    "evaluation_loop",
    "flagged_columns",
    "during",
    "next_block",
    "of_run",
    "per_rank",
    "plans",
    "sampler",
    "set_initial_training_values",
    "snapshot",
    "use_data_parallel",
}
_WIDTH = 100


def page() -> str:
    parts = [
        "# Reference",
        "Every public name and flag. `make reference` writes this page from the source.",
        " · ".join(map(_link, ["Commands", *MODULES])),
        "## Commands",
        *_commands(),
    ]
    described: dict[object, str] = {}
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", _doc(module)]
        for name in module.__all__:
            parts += _public_name(module.__name__, name, getattr(module, name), described)
    return "\n\n".join(filter(None, parts)) + "\n"


def _commands() -> Iterator[str]:
    group: Any = typer.main.get_command(cli._app)
    context = typer.Context(group)
    for name in group.commands:
        _, command, _ = group.resolve_command(context, [name])
        yield f"### h5store {name}"
        yield inspect.cleandoc(command.help)
        if command.params:
            yield "\n".join(["| Argument | Meaning |", "|---|---|", *map(_flag, command.params)])


def _flag(flag: Any) -> str:
    if flag.param_type_name == "argument":
        usage = flag.metavar or flag.name.upper()
    elif flag.is_flag:
        usage = ", ".join([*flag.opts, *flag.secondary_opts])
    else:
        usage = f"{', '.join(flag.opts)} {flag.metavar or 'VALUE'}"
    meaning = flag.help or ""
    if flag.default and flag.default is not True and not flag.required:
        meaning += f" Default: {flag.default}."
    cells = f"`{usage}`", meaning.strip()
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _public_name(module: str, name: str, value: Any, described: dict[object, str]) -> Iterator[str]:
    """`described` has the name under which each docstring and member stands already."""
    heading = name if name not in described.values() else f"{name} ({module})"
    yield f"### {heading}"
    is_class = inspect.isclass(value)
    if is_class and issubclass(value, Exception):
        bases = ", ".join(base.__name__ for base in value.__bases__)
        yield _code(f"class {name}({bases})")
    elif not inspect.isabstract(value):
        yield _code(_signature(name, value))
    first = described.setdefault(_doc(value), heading)
    yield _doc(value) if first == heading else f"See {_link(first)}."

    listed: list[str] = []
    shared: dict[str, list[str]] = {}
    for member_name, member in _members(value).items() if is_class else ():
        if member in described:
            shared.setdefault(described[member], []).append(f"`{member_name}`")
            continue
        described[member] = heading
        is_property = isinstance(member, property)
        usage = member_name if is_property else _signature(member_name, member, one_line=True)
        listed.append(f"- **`{usage}`**: {' '.join(_doc(member).split())}")
    yield "\n".join(listed)
    for owner, names in shared.items():
        yield f"As in {_link(owner)}: {', '.join(names)}."


def _members(cls: type) -> dict[str, Any]:
    """Return a class's public members: those that h5store defines with a docstring."""
    members = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items() if base.__module__.startswith("h5store") else ():
            function = getattr(member, "__func__", member)  # of a class method
            is_code = inspect.isfunction(function) or isinstance(function, property)
            if is_code and function.__doc__ and not name.startswith("_") and name not in _HOOKS:
                members[name] = function
    return dict(sorted(members.items()))


def _signature(name: str, function: Any, one_line: bool = False) -> str:
    """Leave the annotations out: they name private types, and each Python prints its own way."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        if parameter.name not in ("self", "cls"):
            words.append(str(parameter.replace(annotation=parameter.empty)))
    whole = f"{name}({', '.join(words)})"
    if one_line or len(whole) <= _WIDTH:
        return whole
    lines = ["   "]
    for word in words:
        if len(lines[-1]) + len(word) + 2 > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {word},"
    return "\n".join([f"{name}(", *lines, ")"])


def _doc(value: object) -> str:
    return inspect.cleandoc(value.__doc__ or "")


def _link(heading: str) -> str:
    return f"[{heading}](#{heading.replace('.', '').lower()})"


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
