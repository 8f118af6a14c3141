"""What h5store's own stores of rows and of documents have in common."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import xxhash

from h5store.errors import UsageError
from h5store.format import attachments
from h5store.format.manifest import REJECTED, TOKENIZER, VERSIONS, InputFile, Manifest
from h5store.io.cache import Cache
from h5store.io.folder import Folder
from h5store.io.publish import read_inputs, read_side_file
from h5store.io.shard_reader import ShardFile
from h5store.stores.base import BaseStore
from h5store.stores.decoding import decoder
from h5store.urls import is_url


class HDF5Store(BaseStore):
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
        self.schema = manifest
        self.uncached_remote = not cache and is_url(folder.shown)
        self.shard_sizes = manifest.column("rows")
        self._size = sum(self.shard_sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_decoder"}

    def rejected(self) -> Iterator[dict[str, Any]]:
        name = self.manifest.file(REJECTED)
        if name:
            yield from map(json.loads, self.side_file(name).splitlines())

    def decode(self, ids: Sequence[int]) -> str:
        if not self.schema.tokenizer:
            return super().decode(ids)
        return self._decoder([int(i) for i in ids])

    def info(self) -> dict[str, Any]:
        manifest = self.manifest
        info = super().info() | {
            "format_version": VERSIONS[manifest.unit],
            "tokens": sum(manifest.column("tokens")),
            "bytes": sum(manifest.column("size")),
        }
        for key, pattern in [("tokenizer_dir", TOKENIZER), ("rejected_file", REJECTED)]:
            name = manifest.file(pattern)
            info[key] = name and self.folder.show(name)
        info |= manifest.model_dump(mode="json", include={"compact", "settings", "summary"})
        return info | {"inputs": [input.model_dump() for input in self.inputs]}

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        return self._inputs

    def side_file(self, name: str) -> bytes:
        return read_side_file(self.folder, self.manifest, name)

    def origin_of(self, row: int) -> list[tuple[str, int]]:
        origins = []
        for line in self.lines_of(row):
            number = bisect_right(self._first_lines, line - 1) - 1
            origins.append((self.inputs[number].path, line - self._first_lines[number]))
        return origins

    def lines_of(self, row: int) -> list[int]:
        """Return the line of each document in a sample, from 1, in all `inputs` end to end."""
        return []

    def read_images(
        self, file: ShardFile, place: str, attached: Sequence[int]
    ) -> list[bytes] | list[str]:
        """Return the images that an offset, size and hash stand for. `place` is for messages."""
        offset, size, checksum = attached
        if not size:
            return []
        span = file.shard.side.get("attachments")
        data = file.read(span.offset + offset, size) if span and offset + size <= span.size else b""
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise file.damaged(f", {place}: the checksum of its images is wrong")
        items = attachments.split(data)
        if self.schema.images == "paths":
            return [item.decode(errors="surrogateescape") for item in items]
        return items

    @cached_property
    def _inputs(self) -> tuple[InputFile, ...]:
        return read_inputs(self.folder, self.manifest)

    @cached_property
    def _first_lines(self) -> list[int]:
        return list(accumulate((input.lines for input in self.inputs[:-1]), initial=0))

    @cached_property
    def _decoder(self) -> Callable[[list[int]], str]:
        return decoder(self.folder, self.manifest)
