"""A store's folder in object storage or on a web server, through fsspec."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

from h5store.errors import StoreError, UsageError
from h5store.storage import system
from h5store.storage.folder import Folder
from h5store.storage.retries import is_final, retried, status_of
from h5store.urls import redact, scrub

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
Range = tuple[str, int, int]  # a file's name, an offset and a size

_BLOCK = 8 << 20
_BLOCKS_AT_ONCE = 4
_CONNECTIONS = 256
_WEB = ("http://", "https://")

# By process, as connections do not survive a fork. A child must not close its parent's either.
_filesystems: dict[tuple[int, str, str], AbstractFileSystem] = {}


class RangesIgnoredError(StoreError):
    """The server sends whole files only."""


class RemoteFolder(Folder):
    drafts_are = "in the temporary folder (TMPDIR)"

    def __init__(self, url: str, options: dict[str, Any], answered: bool = False) -> None:
        self.shown = redact(url)
        self.root = url.rstrip("/")
        self._options, self._answered = options, answered

    def __truediv__(self, name: str) -> RemoteFolder:
        return RemoteFolder(self.path(name), self._options, self._answered) if name else self

    def path(self, name: str) -> str:
        base, mark, query = self.root.partition("?") if self._is_web else (self.root, "", "")
        return f"{base.rstrip('/')}/{name}{mark}{query}"

    def scratch(self) -> str:
        self._check_writable()
        return tempfile.gettempdir()

    def sizes(self) -> dict[str, int]:
        def listing(fs: AbstractFileSystem) -> list[dict[str, Any]]:
            fs.invalidate_cache(self.root)  # the Hub's file system always keeps listings
            return list(fs.ls(self.root, detail=True))

        sizes = {}
        for entry in self._request("list", "", listing) or []:
            name = entry["name"].rstrip("/").rpartition("/")[2]
            sizes[name] = -1 if entry["type"] == "directory" else entry["size"] or 0
        return sizes

    def read(self, name: str) -> bytes | None:
        return self._request("read", name, lambda fs: fs.cat_file(self.path(name)))

    def ranges(self, wanted: list[Range]) -> list[bytes]:
        """Fetch each (name, offset, size) at the same time, and again if it fails or is short."""
        replies = [b""] * len(wanted)
        missing = [slot for slot, (_, _, size) in enumerate(wanted) if size]

        def fetch_missing(fs: AbstractFileSystem) -> None:
            failures = {}
            attempt = self._try_ranges(fs, [wanted[slot] for slot in missing])
            for slot, reply in zip(missing, attempt, strict=True):
                if isinstance(reply, BaseException):
                    failures[slot] = reply
                else:
                    replies[slot] = reply
            missing[:] = sorted(failures, key=lambda slot: not is_final(failures[slot]))
            if missing:
                raise failures[missing[0]]

        failure = self._attempt(fetch_missing)[1] if missing else None
        if failure:
            raise self._error("read", wanted[missing[0]][0], failure)
        return replies

    def blocks(self, name: str) -> Iterator[bytes]:
        details = self._request("read", name, lambda fs: fs.info(self.path(name)))
        if details is None:
            raise self._error("read", name, FileNotFoundError())
        size = details["size"] or 0
        blocks = [(name, start, min(_BLOCK, size - start)) for start in range(0, size, _BLOCK)]
        done = 0
        with contextlib.suppress(RangesIgnoredError):
            while done < len(blocks):
                # A web server that ignores ranges would send the whole file for each of them.
                count = 1 if self._is_web and not done else _BLOCKS_AT_ONCE
                yield from self.ranges(blocks[done : done + count])
                done += count
            if size:
                return
        yield (self.read(name) or b"")[done * _BLOCK :]

    def publish(self, draft: IO[bytes], name: str) -> None:
        def upload(fs: AbstractFileSystem) -> bool:  # an object appears whole or not at all
            if not fs.async_impl:  # those have real folders; the others would make a bucket
                fs.makedirs(self.path(name).rpartition("/")[0], exist_ok=True)
            fs.put_file(draft.name, self.path(name))
            return True

        draft.flush()
        if not self._request("write", name, upload):
            raise self._error("write", name, "there is no such bucket")

    def move(self, source: str, name: str) -> None:
        data = self.read(source)
        if data is None:
            raise self._error("write", name, "its draft is gone")
        self.write(name, data)

    def discard(self, name: str, into: str) -> None:
        if (self / into).sizes():
            self.remove(name)

    def remove(self, name: str) -> None:
        def delete(fs: AbstractFileSystem) -> None:
            # Not `fs.rm`: it takes a path with brackets for a glob, and deletes what that matches.
            with ThreadPoolExecutor() as threads:
                list(threads.map(partial(_delete_file, fs), fs.find(self.path(name))))
            if not fs.async_impl:  # those have real folders
                for folder in reversed(fs.find(self.path(name), withdirs=True)):
                    fs.rmdir(folder)

        self._request("delete", name, delete)

    def remove_if_empty(self, name: str = "") -> None:
        """Object storage has no empty folders."""

    @contextlib.contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        self._check_writable()
        yield

    @property
    def _is_web(self) -> bool:
        return self.root.lower().startswith(_WEB)

    def _check_writable(self) -> None:
        if self._is_web:
            raise UsageError(
                f"{self.shown} is on a web server, which can only be read. Write to a local folder "
                "or a bucket (s3://...), and serve the store from there."
            )

    def _try_ranges(
        self, fs: AbstractFileSystem, wanted: list[Range]
    ) -> list[bytes | BaseException]:
        replies: list[bytes | BaseException] = fs.cat_ranges(
            [self.path(name) for name, _, _ in wanted],
            [offset for _, offset, _ in wanted],
            [offset + size for _, offset, size in wanted],
            on_error="return",
        )
        for slot, (reply, (_, _, size)) in enumerate(zip(replies, wanted, strict=True)):
            if isinstance(reply, BaseException) or len(reply) == size:
                continue
            if len(reply) > size:
                raise RangesIgnoredError(
                    f"Cannot read {self.show(wanted[slot][0])}: the server ignores Range requests, "
                    f"and sent {len(reply):,} bytes for {size:,}. Pass cache_dir, so that whole "
                    "shards are downloaded, or copy the store to a local disk."
                )
            replies[slot] = OSError(f"got {len(reply):,} of {size:,} bytes")
        return replies

    def _request(self, verb: str, name: str, call: Callable[[AbstractFileSystem], T]) -> T | None:
        """Return what the call does, or None if there is no such file."""
        reply, failure = self._attempt(call)
        if failure and not isinstance(failure, FileNotFoundError):
            raise self._error(verb, name, failure)
        return reply

    def _attempt(
        self, call: Callable[[AbstractFileSystem], T]
    ) -> tuple[T | None, Exception | None]:
        """Return the reply or the last failure, which may hold a key and so is never a context."""
        filesystem, reply, failure = self._filesystem(), None, None
        try:
            reply = retried(lambda: call(filesystem), self._answered)
        except RangesIgnoredError:
            raise
        except Exception as error:  # each storage library has its own classes
            failure = error
        if not failure or isinstance(failure, FileNotFoundError):
            self._answered = True
        return reply, failure

    @property
    def _key(self) -> tuple[int, str, str]:
        server = "/".join(self.root.split("/")[:3])
        return os.getpid(), server, repr(self._options)

    def _filesystem(self) -> AbstractFileSystem:
        filesystem = _filesystems.get(self._key)
        if filesystem is not None:
            return filesystem
        try:
            return _filesystems.setdefault(self._key, connect(self.root, self._options))
        except Exception as error:
            kind = UsageError if isinstance(error, ImportError | ValueError) else StoreError
            cause = self._scrubbed(error)
        raise kind(f"Cannot open {self.shown}: {cause}.")

    def _error(self, verb: str, name: str, cause: BaseException | str) -> StoreError:
        _filesystems.pop(self._key, None)  # the next try may have other keys in the environment
        reason = self._scrubbed(cause)
        if isinstance(cause, FileNotFoundError):
            reason = "there is no such file"
        elif isinstance(cause, BaseException) and status_of(cause):
            words = self._scrubbed(getattr(cause, "message", "") or cause)
            reason = f"the server answered {status_of(cause)} ({words})"
            if status_of(cause) in (401, 403):
                reason += ". Check your credentials, and their access to it"
        return StoreError(f"Cannot {verb} {self.show(name)}: {reason}.")

    def _scrubbed(self, cause: object) -> str:
        return scrub(str(cause) or type(cause).__name__, self.root, self._options).rstrip(".")


def _delete_file(filesystem: AbstractFileSystem, path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # another job was quicker
        filesystem.rm_file(path)


def connect(url: str, options: dict[str, Any]) -> AbstractFileSystem:
    """Return an fsspec file system that keeps no listings, and leaves retries to `retried`."""
    from fsspec.core import url_to_fs
    from fsspec.dircache import DirCache

    if url.lower().startswith(_WEB):  # ranges of a gzipped reply are not those of the file
        headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
        options = options | {"headers": headers}
    filesystem = url_to_fs(url, **options, skip_instance_cache=True)[0]
    if isinstance(filesystem.dircache, DirCache):
        filesystem.dircache.use_listings_cache = False  # other jobs write here too
    if "s3" in filesystem.protocol:
        filesystem.retries = 1  # s3fs and botocore would multiply each attempt by up to 125
        defaults = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": system.open_file_budget(_CONNECTIONS),  # botocore's is 10
        }
        filesystem.config_kwargs = defaults | filesystem.config_kwargs
    return filesystem
