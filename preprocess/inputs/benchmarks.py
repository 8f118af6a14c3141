"""The items that `decontaminate` looks for: each string of some records."""

import os
from collections.abc import Iterable, Iterator, Mapping

from h5store.errors import DataError, RecordError
from h5store.preprocess.inputs.finding import find_inputs, names_a_file
from h5store.preprocess.inputs.hugging_face import is_dataset
from h5store.preprocess.inputs.input import Input, ReadOptions, StorageOptions
from h5store.preprocess.inputs.reading import records
from h5store.preprocess.inputs.selection import has_data_suffix
from h5store.preprocess.keys import texts_in
from h5store.views.contamination import Item


class _BenchmarkOptions(ReadOptions):
    default_splits = ("test", "validation", "dev", "train")
    mixes_splits = True


def read_items(given: object, storage_options: StorageOptions | None = None) -> list[Item]:
    """Read what `prepare` can read, or many such things, texts and records."""
    items: list[Item] = []
    for number, source in enumerate(_sources(given), 1):
        if type(source) is dict or (isinstance(source, str) and not _is_path(source)):
            items += [Item(text, "<texts>", number) for text in texts_in(source)]
            continue
        for input in find_inputs(source, _BenchmarkOptions(), storage_options=storage_options):
            items += _items_of(input)
    return items


def _sources(given: object) -> Iterable[object]:
    if isinstance(given, str | Mapping) or is_dataset(given) or hasattr(given, "columns"):
        return [given]
    return given if isinstance(given, Iterable) else [given]


def _items_of(input: Input) -> Iterator[Item]:
    """Keys count too, once: a table with no header has its first row there."""
    keys: set[str] = set()
    for line, record in records(input):
        if isinstance(record, RecordError):
            raise DataError(f"{input.name}, line {line}: {record}")
        new_keys = sorted(set(_keys_in(record)) - keys)
        keys.update(new_keys)
        for text in [*new_keys, *texts_in(record)]:
            lines = text.splitlines() if input.format == "text" else [text]  # a question on each
            yield from (Item(one, input.name, at) for at, one in enumerate(lines, line))


def _keys_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from map(str, value)
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _keys_in(inner)


def _is_path(text: str) -> bool:
    """A mistyped name must be an error, and a short answer such as 1/2 must not."""
    return os.path.exists(text) or has_data_suffix(text) or (len(text) > 7 and names_a_file(text))
