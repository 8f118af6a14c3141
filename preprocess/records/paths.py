"""Find a value in a record by a name that may reach into objects and lists: `answers.text.0`."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from h5store.preprocess.keys import folded


class Place(NamedTuple):
    """Where a name leads: a key, and the path within its value. The path is mostly empty."""

    key: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.key}.{self.path}" if self.path else str(self.key)


def places(keys: Iterable[str], name: str) -> list[Place]:
    """Return where a name may lead among these keys, its exact spelling first."""
    wanted = folded(name)
    exact, alike, inside = [], [], []
    for key in keys:
        spelled = folded(key)
        if key == name:
            exact.append(Place(key, ""))
        elif spelled == wanted:
            alike.append(Place(key, ""))
        elif wanted.startswith(spelled + "."):
            inside.append(Place(key, name.strip()[len(spelled) + 1 :]))
    return exact + alike[::-1] + inside


def value_at(container: object, name: str) -> Any:
    """Return what a name leads to in a record, an object or a list, or None."""
    container = _opened(container)
    if isinstance(container, dict):
        for key, path in places(container, name):
            value = value_at(container[key], path) if path else container[key]
            if not is_null(value):
                return value
    elif isinstance(container, list | tuple):
        index, _, path = name.partition(".")
        if index.removeprefix("-").isdecimal() and -len(container) <= int(index) < len(container):
            value = container[int(index)]
            return value_at(value, path) if path else value
    return None


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def unread(name: str, value: object, read: Collection[str]) -> Iterator[tuple[str, object]]:
    """Yield the names and values within a column that the folded paths in `read` leave out."""
    if folded(name) in read:
        return
    prefix = folded(name) + "."
    if not any(path.startswith(prefix) for path in read):
        yield name, value
        return
    value = _opened(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from unread(f"{name}.{key}", inner, read)
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            from_end = f"{folded(name)}.{index - len(value)}"
            if any(f"{path}.".startswith(from_end + ".") for path in read):
                index -= len(value)
            yield from unread(f"{name}.{index}", inner, read)


def every_key(value: object) -> Iterator[str]:
    """Yield the last part of each key's folded name, and each list's places, at any depth."""
    waiting = [value]
    while waiting:
        value = from_json_text(waiting.pop())
        if isinstance(value, dict):
            yield from (folded(key).rpartition(".")[2] for key in value)
            waiting += value.values()
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            yield from map(str, range(-len(value), len(value)))
            waiting += value


def leaves(name: object, value: object, depth: int = 3) -> Iterator[tuple[str, object]]:
    """Yield the paths and values within a column, through the first item of each list."""
    if depth and isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from leaves(f"{name}.{key}", inner, depth - 1)
    elif depth and isinstance(value, list) and value and not isinstance(value[0], int | float):
        yield from leaves(f"{name}.0", value[0], depth - 1)
    else:
        yield str(name), value


def from_json_text(value: object) -> Any:
    """Return the list or object that a table's cell holds as JSON text, or else the value."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _opened(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else from_json_text(value)
