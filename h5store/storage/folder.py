"""A store's folder on a file system. `remote.py` has the same for object storage."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import IO, Any

from h5store.errors import StoreError, UsageError
from h5store.storage import system
from h5store.urls import is_url

WORK = ".h5store-work"  # temporary files and receipts; gone once the store is whole
Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]  # fsspec's

_BLOCK = 4 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Folder:
    drafts_are = "there"

    def __init__(self, location: str) -> None:
        self.shown = location
        self.root = os.path.abspath(os.path.expanduser(location))

    def __truediv__(self, name: str) -> "Folder":
        child = Folder(self.path(name))
        child.shown = self.show(name)
        return child if name else self

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def show(self, name: str) -> str:
        """Return a file's name for messages."""
        return f"{self.shown.rstrip('/')}/{name}"

    def scratch(self) -> str:
        """Return where big temporary files go."""
        return self._create(WORK)

    def sizes(self) -> dict[str, int]:
        """List the folder: each name with its size, or with -1 for a folder."""
        sizes = {}
        with self.failing("list", ""), contextlib.suppress(FileNotFoundError):
            for entry in list(os.scandir(self.root)):
                with contextlib.suppress(OSError):  # deleted meanwhile, or a broken link
                    sizes[entry.name] = -1 if entry.is_dir() else entry.stat().st_size
        return sizes

    def open(self, name: str) -> int:
        """Open a plain file, or a link to one. A pipe or a device might never end."""
        if not stat.S_ISREG(os.stat(self.path(name)).st_mode):
            raise StoreError(f"{self.show(name)} is not a plain file, so it is not read.")
        return os.open(self.path(name), os.O_RDONLY)

    def read(self, name: str) -> bytes | None:
        with self.failing("read", name):
            try:
                with open(self.open(name), "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def blocks(self, name: str) -> Iterator[bytes]:
        with self.failing("read", name), open(self.open(name), "rb") as file:
            yield from iter(partial(file.read, _BLOCK), b"")

    def write(self, name: str, data: bytes) -> None:
        with self.draft(name) as file:
            file.write(data)
            self.publish(file, name)

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[IO[bytes]]:
        """Open a temporary file, which is deleted unless it is published."""
        with self.failing("write", name):
            path = os.path.join(self.scratch(), f"{secrets.token_hex(8)}.tmp")
            with temporary(path) as file:
                yield file

    def publish(self, draft: IO[bytes], name: str) -> None:
        """Give a draft its name, so that it is whole or absent after any crash."""
        draft.flush()
        os.fsync(draft.fileno())
        self._create(os.path.dirname(name))
        self.move(draft.name, name)

    def move(self, source: str, name: str) -> None:
        with self.failing("write", name):
            os.replace(self.path(source), self.path(name))
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            descriptor = os.open(os.path.dirname(self.path(name)), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def discard(self, name: str, into: str) -> None:
        """Take a file or folder away, unless the folder `into` is gone: in one step, if it can."""
        with self.failing("delete", name), contextlib.suppress(FileNotFoundError):
            os.rename(self.path(name), self.path(f"{into}/{os.path.basename(name)}"))

    def remove(self, name: str) -> None:
        path = self.path(name)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            with self.failing("delete", name), contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def remove_if_empty(self, name: str = "") -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path(name))

    @contextlib.contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        """Wait for other writers, where the file system has locks."""
        with self.failing("create", ""):
            os.makedirs(self.root, exist_ok=True)
        notice = f"Waiting for another job that writes to {self.shown}."
        with system.lock(self.root, shared, notice=notice):
            yield

    @contextlib.contextmanager
    def failing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"Cannot {verb} {self.show(name)}: {error.strerror or error}."
            if error.errno in _FULL:
                text += f" Make room {self.drafts_are}, and run this again."
            raise StoreError(text) from error

    def _create(self, inner: str) -> str:
        """Create a folder inside this one. A link that came with a store leads no write out."""
        path = self.root
        for part in filter(None, inner.split("/")):
            path = os.path.join(path, part)
            if os.path.islink(path):
                raise StoreError(f"{self.show(inner)} is a link. Delete it, and run this again.")
        os.makedirs(path, exist_ok=True)
        return path


@contextlib.contextmanager
def temporary(path: str) -> Iterator[IO[bytes]]:
    """Create a file, and delete it afterwards unless it was renamed."""
    try:
        with open(path, "x+b") as file:
            yield file
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


@contextlib.contextmanager
def replace_file(location: Location) -> Iterator[IO[bytes]]:
    """Open a local file for writing. It appears whole or not at all, and nothing else is left."""
    parent, name = os.path.split(location)
    folder = Folder(parent or ".")
    with folder.failing("write", name):
        os.makedirs(folder.root, exist_ok=True)
        with temporary(folder.path(f".{name}.{secrets.token_hex(4)}.tmp")) as file:
            yield file
            folder.publish(file, name)


@contextlib.contextmanager
def export_folder(
    location: Location, overwrite: bool, exported: Callable[[Folder], Collection[str]]
) -> Iterator[Folder]:
    """Yield a local folder that takes the place of `location` once it is whole.

    `exported` gives the names that an earlier export wrote there. Nothing else is ever replaced.
    """
    if is_url(os.fspath(location)):
        raise UsageError("An export is read from a file system, so write it to a local folder.")
    out = Folder(os.fspath(location))

    def holds_older() -> bool:
        names = out.sizes().keys()
        others = sorted(names - set(exported(out)))
        if others:
            raise StoreError(
                f"{out.shown} holds {others[0]}, which no export wrote. Choose another."
            )
        if names and not overwrite:
            raise StoreError(f"{out.shown} already holds an export. Pass overwrite to replace it.")
        return bool(names)

    holds_older()
    target = os.path.realpath(out.root)
    parent, name = os.path.split(target)
    draft, old = (os.path.join(parent, f".{name}.{secrets.token_hex(4)}.tmp") for _ in range(2))
    try:
        with out.failing("write", ""):
            os.makedirs(draft)
            yield Folder(draft)
            if holds_older():
                os.rename(target, old)
            try:
                os.rename(draft, target)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.rename(old, target)
                raise
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
