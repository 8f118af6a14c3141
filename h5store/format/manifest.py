"""manifest.json: all that is needed to open a store. A folder without it is not a store."""

import contextlib
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import NonNegativeInt

from h5store.core.samples import unify_columns
from h5store.core.schema import (
    ATTACHED,
    CUSTOM,
    LAYOUTS,
    NUMBER_TYPES,
    ColumnInfo,
    Json,
    Model,
    Schema,
)
from h5store.errors import StoreError
from h5store.format import blocks
from h5store.format.directory import DIRECTORY
from h5store.hashing import canonical, digest, digest_in_parts, digest_with_list
from h5store.validation import explain

T = TypeVar("T")

NAME = "manifest.json"
VERSIONS = {"rows": 1, "documents": 2}
REPAIR = "Copy the store again, or prepare it with --overwrite."

# These are the only names that a manifest may hold, and the only ones that h5store deletes.
SHARD = r"shard-[0-9]{6,}-[0-9]{5,}-[0-9a-f]{16}\.h5"
REJECTED = r"rejected-[0-9a-f]{16}\.jsonl"
INPUTS = r"inputs-[0-9a-f]{16}\.json"
TOKENIZER = r"tokenizer-[0-9a-f]{16}"
_FILE = rf"{REJECTED}|{INPUTS}|{TOKENIZER}(/\w[\w.-]*)+"

# The shards come last, one to a line. In a long list, a line is checked when it is first used.
_OPENING, _CLOSING, _LAZY_BYTES = b',\n "shards": [\n', b"\n]}\n", 1 << 16
_BLOCK_LINES = 1024  # searched at a time
_PATTERNS = {
    "id": re.compile(rb'"id":"([0-9a-f]{16})"'),
    "hash": re.compile(rb'"hash":"([0-9a-f]{16})"'),
    "rows": re.compile(rb'"rows":([1-9][0-9]{0,11})[,}]'),
    "tokens": re.compile(rb'"tokens":([0-9]{1,18})[,}]'),
    "size": re.compile(rb'"size":([0-9]{1,18})[,}]'),
}
_SPANS = re.compile(rb'"side":\{(?:[^{}]*\{[^{}]*\})*\}')  # which have a size and a hash too

# The keys of a Manifest that the file of each format lacks.
_NOT_WRITTEN = {
    "rows": {"unit", "columns", "block_tokens", "compression"},
    "documents": {"unit", "compact", "inputs"},
}

Hash = Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{16}$")]


class LazyLines(Sequence[T]):
    """A long JSON list, written an item to a line, whose items are parsed only when they are used.

    Parsing all of 100,000 shards' entries would take seconds and hundreds of MB in every rank.
    """

    def __init__(self, data: bytes, start: int, stop: int, parse: Callable[[bytes], T]) -> None:
        self._data, self._parse = data, parse
        self._starts = array("q", [start])
        line_break = data.find(b"\n", start, stop)
        while line_break >= 0:
            self._starts.append(line_break + 1)
            line_break = data.find(b"\n", line_break + 1, stop)
        self._starts.append(stop + 1)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return tuple(map(self.__getitem__, at))
        return self._parse(self._data[self._starts[at] : self._starts[at + 1] - 1].rstrip(b","))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def blocks(self) -> Iterator[tuple[range, bytes]]:
        """Yield the numbers of some lines at a time, and their text without line breaks."""
        for first in range(0, len(self), _BLOCK_LINES):
            lines = range(first, min(first + _BLOCK_LINES, len(self)))
            text = self._data[self._starts[first] : self._starts[lines.stop] - 1]
            yield lines, text.replace(b"\n", b"")


class Span(Model, frozen=True):
    """Where a side dataset lies in its shard."""

    offset: NonNegativeInt
    size: NonNegativeInt
    hash: Hash


class Shard(Model, frozen=True):
    name: Annotated[str, pydantic.Field(pattern=f"^{SHARD}$")]
    id: Hash  # of its content; seeds the checksums of its records
    rows: Annotated[int, pydantic.Field(gt=0, lt=10**12)]  # its samples: rows or documents
    tokens: Annotated[int, pydantic.Field(ge=0, lt=10**18)]
    size: Annotated[int, pydantic.Field(gt=0, lt=1 << 62)]
    offset: NonNegativeInt  # of the first record: a row, or a block of tokens
    hash: Hash  # of the whole file
    first_line: NonNegativeInt = 0  # lines of all inputs before its task
    side: dict[str, Span] = {}  # datasets that are checked as a whole


class InputFile(Model, frozen=True):
    path: str
    size: NonNegativeInt
    lines: NonNegativeInt
    hash: str


class Manifest(Schema, frozen=True):
    compact: bool
    settings: Json = {}
    summary: Json = {}  # what was recognised, and the counts
    inputs: tuple[InputFile, ...] = ()  # in format 2, `publish` moves them to one of the files
    files: dict[Annotated[str, pydantic.Field(pattern=f"^({_FILE})$")], Hash] = {}
    columns: tuple[ColumnInfo, ...] = ()
    block_tokens: Annotated[int, pydantic.Field(ge=0, le=1 << 20, multiple_of=8)] = 0
    compression: Literal["zstd"] | None = None
    shards: Sequence[Shard]

    @staticmethod
    def of(
        schema: Schema,
        shards: Iterable[Shard],
        *,
        compact: bool = True,
        compress: bool = False,
        columns: Iterable[ColumnInfo] = (),
        **more: Any,
    ) -> "Manifest":
        """Describe what writers wrote. `columns` are those of all the writers of documents."""
        keys = {name: getattr(schema, name) for name in Schema.model_fields}
        if schema.unit == "documents":
            compact = True
            keys["columns"] = unify_columns(columns)
            keys["block_tokens"] = blocks.block_tokens(compress)
            keys["compression"] = "zstd" if compress else None
        return Manifest(**keys, compact=compact, shards=tuple(shards), **more)

    @property
    def fingerprint(self) -> str:
        fields = [(field.name, field.dtype, field.shape) for field in self.fields]
        shards = zip(self._of_shards("id", bytes.decode), self._of_shards("rows", int), strict=True)
        return digest_with_list([self.layout, fields], shards)

    def column(self, name: Literal["rows", "tokens", "size"]) -> list[int]:
        """Return one number of every shard."""
        return list(self._of_shards(name, int))

    def hashes(self) -> Iterator[str]:
        return self._of_shards("hash", bytes.decode)

    def _of_shards(self, key: str, convert: Callable[[bytes], T]) -> Iterator[T]:
        """A long list is searched as text, and parsed where that gives no one value a line."""
        if not isinstance(self.shards, LazyLines):
            yield from (getattr(shard, key) for shard in self.shards)
            return
        for lines, text in self.shards.blocks():
            own = _SPANS.sub(b"", text) if key in ("size", "hash") else text
            matches = _PATTERNS[key].findall(own)
            if len(matches) == len(lines):
                yield from map(convert, matches)
            else:
                yield from (getattr(self.shards[line], key) for line in lines)

    def file(self, pattern: str) -> str | None:
        """Return the name of the tokenizer's folder, or of the list of inputs or rejects."""
        for name in self.files:
            match = re.match(pattern, name)
            if match:
                return match[0]
        return None

    def misfits(self, shard: Shard) -> Iterator[str]:
        """Say how a shard's entry disagrees with the rest of the manifest."""
        records = -(-shard.tokens // self.block_tokens) if self.block_tokens else shard.rows
        ends = [span.offset + span.size for span in shard.side.values()]
        if max(shard.offset + records * self._record_size, *ends, 0) > shard.size:
            yield f"the data of {shard.name} would not fit in it"
        if not shard.name.endswith(f"{shard.hash}.h5"):  # a cache knows shards by name alone
            yield f"the name of {shard.name} does not end in its hash"
        if self.block_tokens and DIRECTORY not in shard.side:
            yield f"{shard.name} has no directory"
        origins = shard.side.get("origins")
        if origins and (origins.size % 4 or origins.size < 4 * shard.rows or not self.inputs):
            yield f"the origins of {shard.name} do not match its rows and the inputs"

    @cached_property
    def _record_size(self) -> int:
        """It is 0 for compressed blocks."""
        size = self.dtype.itemsize
        if self.block_tokens:
            size = blocks.block_dtype(self, self.block_tokens).itemsize
        return 0 if self.compression else size


_INPUTS = pydantic.TypeAdapter(tuple[InputFile, ...])


def dump_inputs(inputs: Sequence[InputFile]) -> bytes:
    return b"[\n" + b",\n".join(canonical(input.model_dump()) for input in inputs) + b"\n]\n"


def load_inputs(data: bytes, path: str) -> tuple[InputFile, ...]:
    try:
        return _INPUTS.validate_python(json.loads(data))
    except (ValueError, RecursionError):
        raise StoreError(f"{path} is no list of inputs. {REPAIR}") from None


def dump(manifest: Manifest) -> bytes:
    body = {"format": "h5store", "version": VERSIONS[manifest.unit]}
    body |= manifest.model_dump(mode="json", exclude={"shards", *_NOT_WRITTEN[manifest.unit]})
    shards = [shard.model_dump(mode="json") for shard in manifest.shards]
    head = json.dumps(body | {"checksum": digest(body | {"shards": shards})}, indent=1).encode()
    return head[:-2] + _OPENING + b",\n".join(map(canonical, shards)) + _CLOSING


def load(data: bytes, path: str) -> Manifest:
    at = data.find(_OPENING)
    if at > 0 and len(data) - at > _LAZY_BYTES and data.endswith(_CLOSING):
        with contextlib.suppress(ValueError, RecursionError, StoreError):  # said below
            return _load_lazily(data, at, path)
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from None
    return _validated(body, lambda: digest(body), path)


def _load_lazily(data: bytes, at: int, path: str) -> Manifest:
    span = data, at + len(_OPENING), len(data) - len(_CLOSING)
    lines = LazyLines(*span, json.loads)
    if data.count(b'"rows":', at) != len(lines):
        raise ValueError("the shards are not one to a line")
    body = json.loads(data[:at] + b"}") | {"shards": lines[:1]}

    def checksum() -> str:
        """Hash the canonical text of the whole, in which the shards' lines stand as they are."""
        before = canonical([{name: body[name] for name in body if name < "shards"}])
        after = canonical([{name: body[name] for name in body if name > "shards"}])
        shards = (text for _, text in lines.blocks())
        return digest_in_parts(chain([before[:-2], b',"shards":['], shards, [b"],", after[2:]]))

    head = _validated(body, checksum, path)
    return head.model_copy(update={"shards": LazyLines(*span, partial(_shard, head, path))})


def _shard(head: Manifest, path: str, line: bytes) -> Shard:
    try:
        shard = Shard.model_validate_json(line)
    except pydantic.ValidationError as error:
        raise _damaged(path, explain(error)) from None
    problem = next(head.misfits(shard), None)
    if problem:
        raise _damaged(path, problem)
    return shard


def _validated(body: object, checksum: Callable[[], str], path: str) -> Manifest:
    if not isinstance(body, dict) or body.get("format") != "h5store":
        raise StoreError(f"{path} is not an h5store manifest.")
    version, newest = body.get("version"), max(VERSIONS.values())
    if isinstance(version, int) and version > newest:
        raise StoreError(
            f"{path} has format version {version}, and this h5store reads up to "
            f"version {newest}. Upgrade h5store."
        )
    if body.pop("checksum", None) != checksum():
        raise _damaged(path, "its checksum is wrong")
    unit = next((unit for unit, number in VERSIONS.items() if number == version), None)
    if unit is None:
        raise _damaged(path, f"there is no format version {version!r:.20}")
    del body["format"], body["version"]
    unknown = _NOT_WRITTEN[unit] & body.keys()
    if unknown:
        raise _damaged(path, f"unknown key {min(unknown)}")
    body["unit"] = unit
    if unit == "documents":
        body["compact"] = True
    try:
        manifest = Manifest.model_validate(body)
        manifest = manifest.model_copy(update={"shards": tuple(manifest.shards)})
        problem = next(_contradictions(manifest), None)
    except pydantic.ValidationError as error:
        problem = explain(error)
    except (ValueError, IndexError, OverflowError) as error:
        problem = f"its fields make no record ({error})"
    if problem:
        raise _damaged(path, problem)
    return manifest


def _damaged(path: str, problem: object) -> StoreError:
    return StoreError(f"{path} is damaged: {problem}. {REPAIR}")


def _contradictions(manifest: Manifest) -> Iterator[str]:
    if not ((manifest.fields or manifest.columns) and manifest.shards):
        yield "it has no fields or no shards"
    if manifest.layout not in LAYOUTS:
        yield f"this h5store knows no layout {manifest.layout!r:.60}"
        return
    if manifest.unit == "documents":
        yield from _contradictions_of_documents(manifest)
    layout = LAYOUTS[manifest.layout]
    if not layout.fits(manifest):
        yield f"its fields are not those of the layout {manifest.layout}"
    wider = manifest.details.get("dtypes", {})
    if not isinstance(wider, dict) or not all(
        re.fullmatch(NUMBER_TYPES, str(dtype)) for dtype in wider.values()
    ):
        yield "details.dtypes does not give a type of number for each name"
    names = [field.name for field in manifest.fields]
    if manifest.images and manifest.unit == "rows" and ATTACHED not in names:
        yield "it has images, and no field for them"
    for shard in manifest.shards:
        yield from manifest.misfits(shard)


def _contradictions_of_documents(manifest: Manifest) -> Iterator[str]:
    if not manifest.block_tokens:
        yield "block_tokens is missing"
    if LAYOUTS[manifest.layout] is CUSTOM:
        if manifest.fields:
            yield "it has fields, where custom documents have only columns"
    elif not LAYOUTS[manifest.layout].sequences:
        yield "its documents have no layout of tokens"
    for column in manifest.columns:
        if not (column.dtype or column.only_nulls or column.kind == "string"):
            yield f"the column {column.name!r} has no type"
