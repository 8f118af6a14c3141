"""What h5store's own stores of rows and of documents have in common."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import xxhash

from h5store.core.runs import Partition
from h5store.core.schema import Json, layout_of
from h5store.errors import StoreError, UsageError
from h5store.format.blocks import split_images
from h5store.format.manifest import REJECTED, TOKENIZER, VERSIONS, InputFile, Manifest, Shard
from h5store.hashing import digest_in_parts
from h5store.shards.files import ShardFile, ShardFiles, ShardSet
from h5store.source import TokenSource, check_all
from h5store.storage.cache import Cache
from h5store.storage.folder import Folder
from h5store.storage.publish import read_inputs, read_side_file
from h5store.tokenizer import codec

VERIFY_BYTES = 4 << 20  # at a time


class HDF5Store(TokenSource):
    manifest: Manifest
    folder: Folder

    def __init__(self, folder: Folder, manifest: Manifest, cache: Cache | None) -> None:
        largest = max(manifest.column("size"), default=0) if cache else 0
        if cache and cache.size < largest:
            raise UsageError(
                f"cache_size is {cache.size:,} bytes, and a shard of {folder.shown} has "
                f"{largest:,}. Make the cache larger."
            )
        self.folder, self.manifest = folder, manifest
        self.cache = cache
        self.path, self.fingerprint = folder.shown, manifest.fingerprint
        self.schema, self.layout = manifest, layout_of(manifest)
        self.shards = Partition.of(manifest.column("rows"))
        self.files = ShardFiles(ShardSet(folder, manifest.shards, cache))

    @cached_property
    def tokens(self) -> int:  # type: ignore[override]
        return sum(self.manifest.column("tokens"))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "_decoder"}

    def rejected(self) -> Iterator[Json]:
        name = self.manifest.file(REJECTED)
        if name:
            yield from map(json.loads, self.side_file(name).splitlines())

    def decode(self, ids: Sequence[int]) -> str:
        if not self.schema.tokenizer:
            return super().decode(ids)
        return self._decoder([int(i) for i in ids])

    def info(self) -> Json:
        manifest = self.manifest
        info = super().info() | {
            "format_version": VERSIONS[manifest.unit],
            "tokens": self.tokens,
            "bytes": sum(manifest.column("size")),
        }
        for key, pattern in [("tokenizer_dir", TOKENIZER), ("rejected_file", REJECTED)]:
            name = manifest.file(pattern)
            info[key] = name and self.folder.show(name)
        info |= manifest.model_dump(mode="json", include={"compact", "settings", "summary"})
        return info | {"inputs": [input.model_dump() for input in self.inputs]}

    @cached_property
    def inputs(self) -> tuple[InputFile, ...]:
        return read_inputs(self.folder, self.manifest)

    def verify(self) -> None:
        """A shard's parts come before the hash of the whole, because they can name the place."""

        def check(shard: Shard) -> None:
            alone = self.manifest.model_copy(update={"shards": [shard]})
            uncached = type(self)(self.folder, alone, None)
            uncached.check_samples()
            _check_hash(uncached.files[0])

        shards = [partial(check, shard) for shard in self.manifest.shards]
        check_all([*shards, *(partial(self.side_file, name) for name in self.manifest.files)])

    @abstractmethod
    def check_samples(self) -> None:
        """Read and check all that a store of one shard holds."""

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in self.manifest.files if re.match(TOKENIZER, name)]
        return {name: self.side_file(name) for name in names}

    def side_file(self, name: str) -> bytes:
        return read_side_file(self.folder, self.manifest, name)

    @cached_property
    def _decoder(self) -> Callable[[list[int]], str]:
        return codec(self).decode


def read_images(file: ShardFile, place: str, attached: Sequence[int]) -> tuple[bytes, ...]:
    """Return the images that an offset, size and hash stand for. `place` is for messages."""
    offset, size, checksum = attached
    if not size:
        return ()
    span = file.shard.side.get("attachments")
    data = file.read(span.offset + offset, size) if span and offset + size <= span.size else b""
    if xxhash.xxh3_64_intdigest(data) != checksum:
        raise file.damaged(f", {place}: the checksum of its images is wrong")
    return tuple(split_images(data))


def _check_hash(file: ShardFile) -> None:
    if digest_in_parts(file.folder.blocks(file.shard.name)) == file.shard.hash:
        return
    for name, span in file.shard.side.items():
        end = span.offset + span.size
        starts = range(span.offset, end, VERIFY_BYTES)
        parts = (file.read(at, min(VERIFY_BYTES, end - at)) for at in starts)
        if digest_in_parts(parts) != span.hash:
            raise StoreError(
                f"{file.shown} is damaged outside its records: `{name}` has a wrong hash."
            )
    raise StoreError(f"{file.shown} is damaged outside its records: its hash is wrong.")
