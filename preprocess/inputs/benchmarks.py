"""The items that `decontaminate` looks for: each string of some records."""

import os
from pathlib import PurePath

from h5store.errors import DataError, RecordError
from h5store.preprocess.inputs.finding import find_inputs, names_a_file
from h5store.preprocess.inputs.input import ReadOptions, StorageOptions
from h5store.preprocess.inputs.reading import records
from h5store.preprocess.inputs.selection import has_data_suffix
from h5store.preprocess.keys import texts_in
from h5store.views.contamination import Item


def read_items(given: object, storage_options: StorageOptions | None = None) -> list[Item]:
    """Read what `prepare` can read, or a list of such things, texts and records."""
    items: list[Item] = []
    for number, source in enumerate(given if isinstance(given, list | tuple) else [given], 1):
        if type(source) is dict or (isinstance(source, str) and not _is_path(source)):
            items += [Item(text, "<texts>", number) for text in texts_in(source)]
            continue
        for input in find_inputs(source, ReadOptions(), storage_options=storage_options):
            for line, record in records(input):
                if isinstance(record, RecordError):
                    raise DataError(f"{input.name}, line {line}: {record}")
                for text in texts_in(record):
                    if ".txt" in PurePath(input.name).suffixes and input.format == "text":
                        lines = enumerate(text.splitlines(), line)  # a question on each
                        items += [Item(one, input.name, at) for at, one in lines]
                    else:
                        items.append(Item(text, input.name, line))
    return items


def _is_path(text: str) -> bool:
    """A mistyped name must be an error, and a short answer such as 1/2 must not."""
    return os.path.exists(text) or has_data_suffix(text) or (len(text) > 7 and names_a_file(text))
