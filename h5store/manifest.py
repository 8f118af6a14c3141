"""manifest.json: all that is needed to open a store. A folder without it is not a store."""

import json
import re
from typing import Annotated, Any

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from h5store.errors import StoreError
from h5store.hashing import digest
from h5store.schema import Model, Schema
from h5store.validation import explain

NAME = "manifest.json"
VERSION = 1

# These are the only names that a manifest may hold, and the only ones that h5store deletes.
SHARD = r"shard-\d{6,}-\d{5,}-[0-9a-f]{16}\.h5"
REJECTED = r"rejected-[0-9a-f]{16}\.jsonl"
TOKENIZER = r"tokenizer-[0-9a-f]{16}"
_FILE = rf"{REJECTED}|{TOKENIZER}(/\w[\w.-]*)+"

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
    size: PositiveInt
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
    damaged = f"{path} is damaged: %s. Copy the store again, or prepare it with --overwrite."
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StoreError(damaged % error) from None
    if not isinstance(body, dict) or body.get("format") != "h5store":
        raise StoreError(f"{path} is not an h5store manifest.")
    if isinstance(body.get("version"), int) and body["version"] > VERSION:
        raise StoreError(
            f"{path} has format version {body['version']}, and this h5store reads up to "
            f"version {VERSION}. Upgrade h5store."
        )
    if body.pop("checksum", None) != digest(body):
        raise StoreError(damaged % "its checksum is wrong")
    try:
        manifest = Manifest(**{k: v for k, v in body.items() if k not in ("format", "version")})
        size = manifest.dtype.itemsize
    except pydantic.ValidationError as error:
        raise StoreError(damaged % explain(error)) from None
    except (ValueError, IndexError) as error:
        raise StoreError(damaged % f"its fields make no record ({error})") from None
    for shard in manifest.shards:
        ends = [span.offset + span.size for span in shard.side.values()]
        if max(shard.offset + shard.rows * size, *ends, 0) > shard.size:
            raise StoreError(damaged % f"the data of {shard.name} would not fit in it")
    return manifest
