"""manifest.json: all that is needed to open a store. A folder without it is not a store."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from h5store import layouts
from h5store.errors import StoreError
from h5store.hashing import digest
from h5store.schema import ATTACHED, Model, Schema
from h5store.validation import explain

NAME = "manifest.json"
VERSION = 1
REPAIR = "Copy the store again, or prepare it with --overwrite."

# These are the only names that a manifest may hold, and the only ones that h5store deletes.
SHARD = r"shard-[0-9]{6,}-[0-9]{5,}-[0-9a-f]{16}\.h5"
REJECTED = r"rejected-[0-9a-f]{16}\.jsonl"
TOKENIZER = r"tokenizer-[0-9a-f]{16}"
_FILE = rf"{REJECTED}|{TOKENIZER}(/\w[\w.-]*)+"
_NUMBERS = ["bool", "float16", "float32", "float64"]
_NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

Hash = Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{16}$")]


class Span(Model, frozen=True):
    """Where a side dataset lies in its shard."""

    offset: NonNegativeInt
    size: NonNegativeInt
    hash: Hash


class Shard(Model, frozen=True):
    name: Annotated[str, pydantic.Field(pattern=f"^{SHARD}$")]
    id: Hash  # of its records; seeds their checksums
    rows: PositiveInt
    tokens: NonNegativeInt
    size: Annotated[int, pydantic.Field(gt=0, lt=1 << 62)]
    offset: NonNegativeInt  # of the first record
    hash: Hash  # of the whole file
    first_line: NonNegativeInt = 0  # lines of all inputs before its task
    side: dict[str, Span] = {}  # every dataset but `samples`


class Input(Model, frozen=True):
    path: str
    size: NonNegativeInt
    lines: NonNegativeInt
    hash: str


class Manifest(Schema, frozen=True):
    compact: bool
    settings: dict[str, Any] = {}
    summary: dict[str, Any] = {}  # what was recognised, and the counts
    inputs: tuple[Input, ...] = ()
    files: dict[Annotated[str, pydantic.Field(pattern=f"^({_FILE})$")], Hash] = {}
    shards: tuple[Shard, ...]

    @property
    def fingerprint(self) -> str:
        fields = [[field.name, field.dtype, field.shape] for field in self.fields]
        return digest(self.layout, fields, [[shard.id, shard.rows] for shard in self.shards])

    def file(self, pattern: str) -> str | None:
        """Return the name of the tokenizer's folder, or of the list of rejected records."""
        return next((m[0] for name in self.files if (m := re.match(pattern, name))), None)


def dump(manifest: Manifest) -> bytes:
    body = {"format": "h5store", "version": VERSION} | manifest.model_dump(mode="json")
    return json.dumps(body | {"checksum": digest(body)}, indent=1).encode() + b"\n"


def load(data: bytes, path: str) -> Manifest:
    damaged = f"{path.replace('%', '%%')} is damaged: %s. {REPAIR}"
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StoreError(damaged % error) from None
    if not isinstance(body, dict) or body.get("format") != "h5store":
        raise StoreError(f"{path} is not an h5store manifest.")
    if isinstance(version := body.get("version"), int) and version > VERSION:
        raise StoreError(
            f"{path} has format version {version}, and this h5store reads up to "
            f"version {VERSION}. Upgrade h5store."
        )
    if body.pop("checksum", None) != digest(body):
        raise StoreError(damaged % "its checksum is wrong")
    if version != VERSION:
        raise StoreError(damaged % f"there is no format version {version!r:.20}")
    del body["format"], body["version"]
    try:
        manifest = Manifest.model_validate(body)
        problem = next(_contradictions(manifest), None)
    except pydantic.ValidationError as error:
        problem = explain(error)
    except (ValueError, IndexError, OverflowError) as error:
        problem = f"its fields make no record ({error})"
    if problem:
        raise StoreError(damaged % problem)
    return manifest


def _contradictions(manifest: Manifest) -> Iterator[str]:
    size = manifest.dtype.itemsize
    if not (manifest.fields and manifest.shards):
        yield "it has no fields or no shards"
    if prefixes := layouts.SEQUENCES.get(manifest.layout):
        named = {field.name: field for field in manifest.fields}
        ids = [named.get(f"{prefix}input_ids", manifest.fields[0]) for prefix in prefixes]
        needed = layouts.fields(manifest.layout, ids[0].dtype, tuple(f.shape[0] for f in ids))
        if not set(needed) <= set(manifest.fields):
            yield f"its fields are not those of the layout {manifest.layout}"
    wider = manifest.details.get("dtypes", {})
    if not isinstance(wider, dict) or not all(dtype in _NUMBERS for dtype in wider.values()):
        yield "details.dtypes does not give a type of number for each name"
    if manifest.images and ATTACHED not in (field.name for field in manifest.fields):
        yield "it has images, and no field for them"
    for shard in manifest.shards:
        ends = [span.offset + span.size for span in shard.side.values()]
        if max(shard.offset + shard.rows * size, *ends, 0) > shard.size:
            yield f"the data of {shard.name} would not fit in it"
        if not shard.name.endswith(f"{shard.hash}.h5"):  # a cache knows shards by name alone
            yield f"the name of {shard.name} does not end in its hash"
        origins = shard.side.get("origins")
        if origins and (origins.size % 4 or origins.size < 4 * shard.rows or not manifest.inputs):
            yield f"the origins of {shard.name} do not match its rows and the inputs"
