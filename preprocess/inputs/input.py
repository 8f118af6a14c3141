"""What an input and its records are, how it is to be read, and the notes on what that left out."""

import codecs
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from h5store.display.text import counted
from h5store.errors import DataError, RecordError, UsageError

_MAX_NAMES = 10  # a folder may hold a million images
MB = 1 << 20
MAX_DEPTH = 200
_NESTING = frozenset({dict, list})
_SPEAKER_KEYS = ("role", "from")

FormatName = Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text"]
Record = dict[str, Any]
StorageOptions = dict[str, Any]
FileSystem = Any  # fsspec's, which has no type hints; None for local files
Numbered = tuple[int, Record | RecordError]
Reader = Generator[Numbered, None, int]  # returns the number of lines that it covered


@dataclass
class Notice:
    """One statement, and the files that it is true of."""

    text: str
    advice: str
    names: list[str] = field(default_factory=list)  # the first few
    count: int = 0
    last: str = ""

    def __str__(self) -> str:
        files = ", ".join(self.names)
        if self.count > len(self.names):
            files += f" and {self.count - len(self.names):,} more"
        return f"{self.text} ({counted(self.count, 'file')}): {files}. {self.advice}".strip()


class Notices:
    """Notices in the order of their first mention. Files must arrive in the order of reading."""

    def __init__(self) -> None:
        self._by_text: dict[str, Notice] = {}

    def __iter__(self) -> Iterator[Notice]:
        return iter(self._by_text.values())

    def note(self, name: str, text: str, advice: str = "") -> None:
        self.extend([Notice(text, advice, [name], 1, name)])

    def extend(self, notices: Iterable[Notice]) -> None:
        for new in notices:
            notice = self._by_text.setdefault(new.text, Notice(new.text, new.advice))
            repeated = int(new.names[0] == notice.last)  # by another piece of the same file
            notice.names = (notice.names + new.names[repeated:])[:_MAX_NAMES]
            notice.count += new.count - repeated
            notice.last = new.last


def _split_at_commas(given: object) -> object:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else given


Listed = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]  # or one text: "a,b"


class ReadOptions(BaseModel):
    """How inputs are found and read."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
    default_splits: ClassVar[tuple[str, ...]] = ("train",)  # the first that a data set has
    mixes_splits: ClassVar[bool] = False  # files for testing may be read beside those for training

    format: FormatName | None = None
    """Format of the input files. Default: by suffix and content."""
    include: Listed | None = None
    """Read just these files of a folder, glob or archive: '*.py,README*'."""
    encoding: str | None = None
    """Encoding of files with no byte-order mark. Default: UTF-8."""
    delimiter: str | None = None
    """The character between CSV cells, or 'tab'. Default: detected."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes enclose a table's cells, or are plain text."""
    column_names: Listed | None = None
    """The columns of a table that has no header row: label,text."""
    json_field: str | None = Field(default=None, min_length=1)
    """The key of a JSON file's list of records, or '.' if the file is one record."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What makes one document in a plain text file."""
    limit: int | None = Field(default=None, ge=1)
    """Read only the first N records."""
    dataset_config: str | None = None
    """Configuration of a Hugging Face data set."""
    split: str | None = None
    """Split of a Hugging Face data set, or a slice of one. Default: train."""
    streaming: bool = False
    """Stream a Hugging Face data set without downloading it first."""

    def flagged_columns(self) -> set[str]:
        """Return the top-level columns that flags such as --text-column name, in lower case."""
        paths = [value for name, value in self if name.endswith("_column") and value]
        return {path.partition(".")[0].lower() for path in paths}

    @field_validator("column_names")
    @classmethod
    def _distinct_columns(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names) - {""}) < len(names):
            raise ValueError("give each column a name of its own")
        return names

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


def refuse_repeated_names(place: str, columns: list[str], advice: str = "") -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise DataError(
                f"{place}: {count} columns are named {name!r}. Give each a name of its own.{advice}"
            )


def few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


class Rows:
    """An iterable that can be looked into without loss, even if it runs only once."""

    def __init__(self, source: Iterable[object]) -> None:
        self._source = source
        self._seen: list[object] = []
        self._rest: Iterator[object] | None = None
        self._started = False

    @property
    def once(self) -> bool:
        return isinstance(self._source, Iterator)

    @property
    def size(self) -> int | None:
        """The number of records, if `at` can fetch any of them."""
        if isinstance(self._source, list | tuple):
            return len(self._source)
        return getattr(self._source, "rows", None)

    def at(self, index: int) -> Record | RecordError:
        return as_record(self._source[index])  # type: ignore[index]

    def _resume(self) -> Iterator[object]:
        if self._rest is None:
            if self._started and self.once:
                raise UsageError("A generator of records can be read only once. Pass a list.")
            # Copied because a generator may fill one dict again and again.
            self._rest = (dict(row) if type(row) is dict else row for row in self._source)
            self._started = True
        return self._rest

    def preview(self) -> Iterator[object]:
        yield from self._seen
        for row in self._resume():
            self._seen.append(row)
            yield row

    def __iter__(self) -> Iterator[object]:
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
    path: str = field(default="", repr=False)  # empty for a file inside an archive
    filesystem: FileSystem = field(default=None, repr=False)
    rows: Rows | None = field(default=None, repr=False)  # in place of a file
    class_names: dict[str, list[str]] = field(default_factory=dict)
    # The columns that Python's numbers would widen, such as float32, by their folded paths.
    number_types: dict[str, str] = field(default_factory=dict)
    # Those of finding the inputs. Each pass over a file collects its own on a copy.
    notices: Notices = field(default_factory=Notices, repr=False, compare=False)

    def note(self, text: str, advice: str = "") -> None:
        self.notices.note(self.name, text, advice)


@dataclass(frozen=True)
class Section:
    """A stretch of a file that can be read without what comes before it."""

    start: int
    end: int
    size: int  # its share of the file's size, which includes any header and footer
    origin: int  # where the file's first section starts
    schema: bytes = field(default=b"", repr=False)  # Arrow's, in formats that have rows, not lines
    row_groups: range | None = None  # Parquet's
    rows: int = 0  # in those, where a footer says


@dataclass(frozen=True)
class BadCell:
    """Stands for a value that cannot be read. It spoils a record only if its column is used."""

    message: str
    reason: str

    def error(self) -> RecordError:
        return RecordError(self.message, self.reason)

    def __format__(self, spec: str) -> str:
        raise self.error()  # a record function is putting it into a text


def used_value(value: object) -> object:
    """Return the value of a column that is used as text or turns, with any bytes decoded."""
    if isinstance(value, BadCell):
        raise value.error()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RecordError("a cell holds bytes that are not UTF-8 text", "not UTF-8") from None
    turns = value if type(value) is list else []
    if turns and type(turns[0]) is dict and bytes in map(type, turns[0].values()):
        return [_with_text(turn) for turn in turns]
    return value


def _with_text(turn: object) -> object:
    if not isinstance(turn, dict):
        return turn
    return {
        key: cell if key in ("bytes", "image") else used_value(cell) for key, cell in turn.items()
    }


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in _SPEAKER_KEYS)


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def _is_exchange(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"prompt", "completion"}


def too_deep() -> RecordError:
    return RecordError(f"nested more than {MAX_DEPTH} levels deep", "nested too deeply")


def as_record(value: object) -> Record | RecordError:
    """Return a parsed value as a record, or say why it is none."""
    if type(value) is dict and _NESTING.isdisjoint(map(type, value.values())):  # most records
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, Mapping):
        value = dict(value)
    if isinstance(value, list) and value and all(map(_is_exchange, value)):
        said = [text for pair in value for text in (pair["prompt"], pair["completion"])]
        roles = cycle(("user", "assistant"))
        value = [{"role": role, "content": text} for text, role in zip(said, roles, strict=False)]
    if is_conversation(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        kind = "null" if value is None else type(value).__name__
        return RecordError(f"expected an object with named columns, found {kind}", "not an object")
    level: Iterable[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = {}  # by id, so that a value which holds itself cannot multiply
        for parent in level:
            cells = parent.values() if isinstance(parent, dict) else parent
            if not _NESTING.isdisjoint(map(type, cells)):
                children.update({id(cell): cell for cell in cells if type(cell) in _NESTING})
        if not children:
            return value
        level = children.values()
    return too_deep()
