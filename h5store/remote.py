"""A store's folder in object storage, through fsspec, with a bounded number of retries."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from h5store.errors import Error, StoreError, UsageError
from h5store.folder import Folder
from h5store.urls import redact

T = TypeVar("T")

_PAUSES = (0.1, 0.4, 1.6, 4.0)  # seconds before each retry
_BLOCK = 8 << 20
_BLOCKS_AT_ONCE = 4


class RemoteFolder(Folder):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.shown = redact(url)
        self.root = url.rstrip("/")
        self._options = options
        self._systems: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_systems": {}}

    def __truediv__(self, name: str) -> "RemoteFolder":
        child = RemoteFolder(self.path(name), self._options)
        child._systems = self._systems
        return child if name else self

    @property
    def _fs(self) -> Any:
        pid = os.getpid()  # connections do not survive a fork
        if pid not in self._systems:
            from fsspec.core import url_to_fs

            try:
                options = {"use_listings_cache": False} | self._options
                self._systems[pid] = url_to_fs(self.root, **options)[0]
            except (ImportError, ValueError) as error:
                raise UsageError(f"Cannot open {self.shown}: {self._safe(error)}.") from None
        return self._systems[pid]

    def scratch(self) -> None:
        return None

    def sizes(self) -> dict[str, int]:
        entries = self._retried("list", "", lambda: self._fs.ls(self.root, detail=True)) or []
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: (
                -1 if entry["type"] == "directory" else entry["size"]
            )
            for entry in entries
        }

    def read(self, name: str) -> bytes | None:
        return self._retried("read", name, lambda: self._fs.cat_file(self.path(name)))

    def ranges(self, wanted: list[tuple[str, int, int]]) -> list[bytes]:
        """Fetch each (name, offset, size) at the same time, and again if it fails or is short."""
        found: list[Any] = [None] * len(wanted)
        missing = list(range(len(wanted)))
        for pause in (0.0, *_PAUSES):
            time.sleep(pause)
            names, offsets, sizes = zip(*(wanted[slot] for slot in missing), strict=True)
            ends = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
            paths = [self.path(name) for name in names]
            replies = self._fs.cat_ranges(paths, list(offsets), ends, on_error="return")
            for slot, reply in zip(missing, replies, strict=True):
                found[slot] = reply
            missing = [
                slot
                for slot in missing
                if not isinstance(found[slot], bytes) or len(found[slot]) != wanted[slot][2]
            ]
            if not missing:
                return found
            if isinstance(found[missing[0]], FileNotFoundError | PermissionError):
                break
        (name, _, size), reply = wanted[missing[0]], found[missing[0]]
        short = isinstance(reply, bytes)
        raise self._error("read", name, f"got {len(reply)} of {size} bytes" if short else reply)

    def blocks(self, name: str) -> Iterator[bytes]:
        size = self._retried("read", name, lambda: self._fs.size(self.path(name)))
        if size is None:
            raise self._error("read", name, FileNotFoundError())
        blocks = [(name, start, min(_BLOCK, size - start)) for start in range(0, size, _BLOCK)]
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            yield from self.ranges(blocks[first : first + _BLOCKS_AT_ONCE])

    def publish(self, draft: IO[bytes], name: str) -> None:
        def upload() -> bool:  # an object appears whole or not at all
            if "file" in self._fs.protocol:
                self._fs.makedirs(self.path(name).rpartition("/")[0], exist_ok=True)
            self._fs.put_file(draft.name, self.path(name))
            return True

        draft.flush()
        if not self._retried("write", name, upload):
            raise self._error("write", name, "there is no such bucket")

    def remove(self, name: str) -> None:
        self._retried("delete", name, lambda: self._fs.rm(self.path(name), recursive=True))

    def remove_if_empty(self, name: str = "") -> None:
        """Object storage has no empty folders."""

    @contextlib.contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        yield

    def _retried(self, verb: str, name: str, call: Callable[[], T]) -> T | None:
        """Return what the call does, or None if there is no such file."""
        pauses = iter(_PAUSES)
        while True:
            try:
                return call()
            except FileNotFoundError:
                return None
            except Error:
                raise
            except Exception as error:  # each storage library has its own classes
                if isinstance(error, PermissionError) or not (pause := next(pauses, None)):
                    raise self._error(verb, name, error) from None
                time.sleep(pause)

    def _error(self, verb: str, name: str, cause: object) -> StoreError:
        reason = "there is no such file" if isinstance(cause, FileNotFoundError) else cause
        return StoreError(f"Cannot {verb} {self.show(name)}: {self._safe(reason).rstrip('.')}.")

    def _safe(self, cause: object) -> str:
        text = redact(str(cause) or type(cause).__name__)
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        return text


def _secrets(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _secrets(value)
        elif value and any(word in name.lower() for word in ("key", "secret", "token", "pass")):
            yield str(value)
