"""Turn Arrow batches into records of plain Python values."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from h5store.errors import DataError, first_line
from h5store.preprocess.sources.cells import BadCell
from h5store.preprocess.sources.inputs import MB, Input, Record

_MOST_ROWS = 1024  # converted at once
_WIDENED = {"halffloat": "float16", "float": "float32", "uint64": "uint64"}  # by Arrow's names


def without_padding(value: Any) -> Any:
    """Drop the nulls that give every struct of a column the same fields."""
    if isinstance(value, dict) and value.keys() != {"bytes", "path"}:
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        return [without_padding(item) for item in value]
    return value


def _object(pairs: list[Any]) -> dict[Any, Any]:
    joined = dict(pairs)
    if len(joined) < len(pairs):
        for key, value in pairs:
            if joined[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return joined


def _with_objects(value: Any, arrow_type: Any) -> Any:
    """Turn maps and JSON cells, which Arrow hands over as pairs and strings, into objects."""
    if value is None:
        return None
    if getattr(arrow_type, "extension_name", "") == "arrow.json":
        return json.loads(value, object_pairs_hook=_object)
    if hasattr(arrow_type, "item_type"):
        return _object([(key, _with_objects(item, arrow_type.item_type)) for key, item in value])
    if isinstance(value, dict):
        return {key: _with_objects(item, arrow_type.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_objects(item, arrow_type.value_type) for item in value]
    return value


def _converted(column: Any) -> list[Any]:
    type_name = str(column.type)
    try:
        cells: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        if not type_name.startswith(("time", "date", "duration")):
            raise
        cells = column.cast("string").to_pylist()  # Python's datetime cannot hold it
    if "struct<" in type_name:
        cells = [without_padding(cell) for cell in cells]
    if "map<" in type_name or "arrow.json" in type_name:
        cells = [_with_objects(cell, column.type) for cell in cells]
    return cells


def _cells(name: str, column: Any) -> list[Any]:
    """Convert a column, and narrow any failure down to its cells."""
    try:
        return _converted(column)
    except (ValueError, OverflowError, KeyError, NotImplementedError) as error:
        if len(column) == 1:
            return [
                BadCell(f"the cell in {name!r} cannot be read ({first_line(error)})", "bad cell")
            ]
    half = len(column) // 2
    return _cells(name, column.slice(0, half)) + _cells(name, column.slice(half))


def check_names(file_name: str, columns: list[str]) -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise DataError(
                f"{file_name}: {count} columns are named {name!r}. Give each a name of its own."
            )


def rows_at_once(rows: int, size: int) -> int:
    """Return how many rows make about a megabyte, given the size of all of them."""
    return max(1, min(_MOST_ROWS, rows * MB // (size or 1)))


def batch_records(batches: Iterable[Any]) -> Iterator[Record]:
    for batch in batches:
        names = batch.schema.names
        step = rows_at_once(len(batch), batch.nbytes)
        for start in range(0, len(batch), step):
            columns = map(_cells, names, batch.slice(start, step).columns)
            for row in zip(*columns, strict=True):
                yield dict(zip(names, row, strict=True))


def described(input: Input, schema: Any) -> Input:
    """Return an input with the classes and the types of numbers that its schema declares."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    class_names = {
        column: list(feature["names"])
        for column, feature in (about.get("info", {}).get("features") or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return replace(input, class_names=class_names, number_types=dict(_number_types(schema, "")))


def _number_types(fields: Iterable[Any], prefix: str) -> Iterator[tuple[str, str]]:
    for field in fields:
        path, kind = prefix + field.name.strip().lower(), field.type
        while hasattr(kind, "value_type"):  # a list
            kind = kind.value_type
        if str(kind).startswith("struct<"):
            yield from _number_types(kind, f"{path}.")
        elif str(kind) in _WIDENED:
            yield path, _WIDENED[str(kind)]
