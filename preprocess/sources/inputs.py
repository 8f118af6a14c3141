"""What an input is, the options for reading it, and the limits on its records."""

import codecs
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from h5store.errors import DataError, RecordError, UsageError

MB = 1 << 20
MAX_RECORD = 1 << 30
MAX_DEPTH = 200

Record = dict[str, Any]
Numbered = tuple[int, Record | RecordError]
Reader = Generator[Numbered, None, int]  # returns the number of lines that it covered


class ReadOptions(BaseModel):
    """How inputs are read."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    default_splits: ClassVar[tuple[str, ...]] = ("train",)  # the first that a data set has

    format: Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text"] | None = Field(
        default=None, description="Format of the input files. Default: by suffix and content."
    )
    encoding: str | None = Field(
        default=None, description="Encoding of files with no byte-order mark. Default: UTF-8."
    )
    delimiter: str | None = Field(
        default=None, description="The character between CSV cells, or 'tab'. Default: detected."
    )
    text_unit: Literal["file", "paragraph", "line"] = Field(
        default="file", description="What makes one document in a plain text file."
    )
    dataset_config: str | None = Field(
        default=None, description="Configuration of a Hugging Face data set."
    )
    split: str | None = Field(
        default=None,
        description="Split of a Hugging Face data set, or a slice of one. Default: train.",
    )
    streaming: bool = Field(
        default=False, description="Stream a Hugging Face data set without downloading it first."
    )
    limit: int | None = Field(default=None, ge=1, description="Read only the first N records.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"unknown encoding {name!r}; try utf-8, cp1252 or gb18030") from None
        return codecs.lookup(name).name

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given in ("tab", "\\t"):
            return "\t"
        if given is not None and (len(given) != 1 or given in '"\r\n'):
            raise ValueError(f"{given!r} cannot be a delimiter; give one character, or 'tab'")
        return given


class Rows:
    """An iterable that can be looked into without loss, even if it runs only once."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self._seen: list[Any] = []
        self._rest: Iterator[Any] | None = None
        self._started = False

    @property
    def once(self) -> bool:
        return isinstance(self._source, Iterator)

    @property
    def size(self) -> int | None:
        """The number of records, if `at` can fetch any of them."""
        listed = isinstance(self._source, list | tuple)
        return len(self._source) if listed else getattr(self._source, "rows", None)  # type: ignore[arg-type]

    def at(self, index: int) -> "Record | RecordError":
        row = self._source[index]  # type: ignore[index]
        return as_record(dict(row) if isinstance(row, Mapping) else row)

    def _resume(self) -> Iterator[Any]:
        if self._rest is None:
            if self._started and self.once:
                raise UsageError("A generator of records can be read only once. Pass a list.")
            # Copied because a generator may fill one dict again and again.
            self._rest = (dict(row) if type(row) is dict else row for row in self._source)
            self._started = True
        return self._rest

    def preview(self) -> Iterator[Any]:
        yield from self._seen
        for row in self._resume():
            self._seen.append(row)
            yield row

    def __iter__(self) -> Iterator[Any]:
        seen, rest = self._seen, self._resume()
        self._seen, self._rest = [], None
        yield from seen
        yield from rest


@dataclass(frozen=True)
class Input:
    """One file, data set or iterable of records."""

    name: str  # for messages and the manifest; free of credentials
    size: int  # bytes as stored, 0 when unknown
    format: str
    options: ReadOptions = field(repr=False)
    path: str = field(default="", repr=False)
    filesystem: Any = field(default=None, repr=False)  # fsspec's, or None for a local file
    rows: Rows | None = field(default=None, repr=False)  # in place of a file
    class_names: dict[str, list[str]] = field(default_factory=dict)


def too_large(name: str) -> DataError:
    return DataError(f"{name}: a record is larger than the limit of 1 GB. Split it into several.")


def too_deep() -> RecordError:
    return RecordError(f"nested more than {MAX_DEPTH} levels deep", "nested too deeply")


def as_record(value: object) -> Record | RecordError:
    """Return a parsed value as a record, or say why it is none."""
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        found = "null" if value is None else type(value).__name__
        return RecordError(f"expected an object with named columns, found {found}", "not an object")
    level: Iterable[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = {  # by id, so that a value which holds itself cannot multiply
            id(child): child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        }.values()
        if not level:
            return value
    return too_deep()
