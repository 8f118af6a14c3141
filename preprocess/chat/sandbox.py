"""Jinja set up as transformers sets it up, without the second that importing it costs a worker."""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import loopcontrols
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# The day that Llama 3's templates fall back on. The real date would make shards differ by run.
TODAY = "2024-07-26"
_DICT_NAMES = frozenset(dir(dict))
_LOOP_NUMBERS = frozenset(("first", "last", "index", "index0", "length"))
_GIVEN_BY_H5STORE = {"messages", "tools", "documents", "add_generation_prompt", "loop"}
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # such a block prints its body
_VERDICTS: dict[tuple[type, str], bool] = {}


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules with short cuts: attribute checks are most of a rendering's time."""

    def getattr(self, obj: object, attribute: str) -> object:
        if type(obj) is dict and attribute not in _DICT_NAMES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_NUMBERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        key = type(obj), attr  # all that jinja's verdict depends on
        if key not in _VERDICTS:
            _VERDICTS[key] = super().is_safe_attribute(obj, attr, value)
        return _VERDICTS[key]


class _Namespace(Namespace):
    """Python looks up hooks under underscore names, so a template may not set them."""

    def __init__(self, /, *args: dict[str, object], **values: object) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a template cannot set {name!r}")
        Namespace.__setitem__(self, name, value)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def compiled(source: str, today: str) -> jinja2.Template:
    """Compile a chat template whose clock stands at the ISO date `today`."""
    now = datetime.fromisoformat(today)
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = lambda value, ensure_ascii=False, indent=None, **options: (
        json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
    )
    environment.globals.update(
        raise_exception=_raise,
        strftime_now=lambda format: now.strftime(format),
        dict=lambda *args, **values: dict(*args, **values),  # the function, not the class
        namespace=_Namespace,
    )
    return environment.from_string(_GENERATION.sub(r"\1with", source))


@lru_cache(maxsize=16)
def variable_names(source: str, assigned: bool = True) -> frozenset[str]:
    """Return the names that a template reads. Without `assigned`, only those of its caller."""
    tree = compiled(source, TODAY).environment.parse(_GENERATION.sub(r"\1with", source))
    names = list(tree.find_all(nodes.Name))
    own = {node.name for node in names if node.ctx != "load"}
    for test in tree.find_all((nodes.Test, nodes.Filter)):  # it gives these a default
        if test.name in ("defined", "undefined", "default") and isinstance(test.node, nodes.Name):
            own.discard(test.node.name)
    read = frozenset(node.name for node in names if node.ctx == "load")
    return read if assigned else read - own - _GIVEN_BY_H5STORE


def plain(value: Any) -> Any:
    """Keep JSON data. An image or array has methods that a template must not reach."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, dict):
        return {key: item if type(item) is str else plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, str) else f"<{type(value).__name__}>"
