"""The file formats. A new one takes a `read` function, a row in `FORMATS` and a `FormatName`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from h5store.preprocess.inputs.formats import arrow, csv, json, text
from h5store.preprocess.inputs.input import Input, Reader, Section


@dataclass(frozen=True)
class Format:
    """How one kind of file is read. Each function gets the file's bytes as they are stored."""

    read: Callable[[Input, BinaryIO], Reader]
    suffixes: tuple[str, ...]
    magic: bytes | None = None  # a pattern for the first bytes, under an unknown suffix
    has_columns: bool = True
    options: tuple[str, ...] = ()  # those that are refused if no input has a format that takes them

    # Cut a big file into sections of about so many bytes, or return None if this one cannot be.
    split: Callable[[Input, BinaryIO, int], list[Section] | None] | None = None
    read_section: Callable[[Input, BinaryIO, Section], Reader] | None = None

    describe: Callable[[Input, BinaryIO], Input] | None = None  # adds what its schema declares


_JSON = Format(
    json.read, (".json",), options=("json_field",), split=json.split, read_section=json.read_section
)
_TABLE_OPTIONS = ("column_names", "quoting")

FORMATS = {
    "jsonl": replace(_JSON, suffixes=(".jsonl", ".ndjson", ".jsonlines", ".jl")),
    "json": replace(_JSON, magic=rb'\s*(\[\s*){0,2}\{\s*"'),
    "parquet": Format(
        arrow.read_parquet,
        (".parquet", ".pq"),
        magic=b"PAR1",
        split=arrow.split_parquet,
        read_section=arrow.read_parquet,
        describe=arrow.describe_parquet,
    ),
    "arrow": Format(
        arrow.read_arrow,
        (".arrow", ".arrows", ".feather", ".ipc"),
        magic=rb"ARROW1|\xff\xff\xff\xff",
        split=arrow.split_arrow,
        read_section=arrow.read_arrow_section,
        describe=arrow.describe_arrow,
    ),
    "csv": Format(partial(csv.read, delimiters=",;\t|"), (".csv",), options=_TABLE_OPTIONS),
    "tsv": Format(partial(csv.read, delimiters="\t,;|"), (".tsv", ".tab"), options=_TABLE_OPTIONS),
    "text": Format(
        text.read,
        (".txt", ".text", ".md", ".rst", ".raw", ".markdown", ".tex"),
        has_columns=False,
        split=text.split,
        read_section=text.read_section,
    ),
}
PLAIN_TEXT = "text"  # the format of source code, and of files with no suffix
