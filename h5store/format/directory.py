"""The directory of a document shard: where its tables lie, and the checksums of their pages."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated
from urllib.parse import quote, unquote

import numpy as np
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from h5store.core.schema import ATTACHED, NUMBER_TYPES

DIRECTORY = "directory"
INDEX = "index"  # for each document: its first token, then the length of each sequence
FRAMES = "frames"  # for each compressed block: the start and size of its frame

PAGE_ROWS = 1024  # in a page of a table with a few numbers a row
_PAGE_BYTES = 32 << 10
_MOST_PAGES = 1 << 14  # in one table, so that a directory stays small

_Count = Annotated[int, pydantic.Field(ge=0, lt=1 << 40)]
_Integer = Annotated[int, pydantic.Field(ge=-(1 << 63), lt=1 << 63)]


class Table(pydantic.BaseModel, frozen=True):
    """A contiguous dataset, which is checked in pages of `page_rows` rows."""

    offset: NonNegativeInt
    dtype: Annotated[str, pydantic.Field(pattern=f"^({NUMBER_TYPES})$")]
    shape: Annotated[tuple[_Count, ...], pydantic.Field(min_length=1, max_length=32)]
    page_rows: PositiveInt
    checksums: str  # each page's hash, end to end

    @cached_property
    def stored(self) -> np.dtype[np.generic]:
        return np.dtype(self.dtype).newbyteorder("<")

    @cached_property
    def row_bytes(self) -> int:
        return self.stored.itemsize * math.prod(self.shape[1:])


class Directory(pydantic.BaseModel, frozen=True):
    """Keys and tables that are not known here are passed over: they are for optional features."""

    tables: dict[str, Table]
    constants: dict[str, _Integer] = {}  # the one value of each table that was left out for that
    page_tokens: list[_Count] = []  # the first token of every PAGE_ROWS-th document

    def contradictions(self, shard_size: int) -> Iterator[str]:
        for name, table in self.tables.items():
            rows = table.shape[0]
            if table.offset + rows * table.row_bytes > shard_size or not table.row_bytes:
                yield f"{describe_table(name)} would not fit in the shard"
            places = name in (INDEX, FRAMES, ATTACHED) or name.startswith("spans.")
            if places and table.stored.kind != "u":
                yield f"{describe_table(name)} has places that are not unsigned integers"
            if len(table.checksums) != 16 * -(-rows // table.page_rows):
                yield f"{describe_table(name)} lacks a checksum for each page"


def page_rows(rows: int, row_bytes: int, of_documents: bool) -> int:
    """Choose the size of a table's pages. `of_documents` says that it has a row a document."""
    most = max(1, _PAGE_BYTES // row_bytes)
    if of_documents and most >= PAGE_ROWS:
        return PAGE_ROWS
    return max(most // 2, 1, -(-rows // _MOST_PAGES))


def table_name(part: str, name: str) -> str:
    """Name the table of a mark, or the `values`, `valid` or `spans` table of a column."""
    return f"{part}.{quote(name, safe='', errors='surrogatepass')}"


def describe_table(table: str) -> str:
    """Return what a message calls a table."""
    part, _, name = table.partition(".")
    if part == "marks":
        return f"the mark {unquote(name)!r}"
    if name:
        return f"the column {unquote(name)!r}"
    known = {INDEX: "the index", FRAMES: "the offset table", ATTACHED: "the index of images"}
    return known.get(table, f"the table {table!r}")
