"""List and read inputs in object storage and on web servers, and outlast short outages."""

import io
import re
from collections.abc import Callable
from http.client import responses
from typing import Any, TypeVar
from urllib.parse import urlsplit

from h5store.errors import DataError, UsageError
from h5store.preprocess.inputs.input import FileSystem, Input
from h5store.storage import retries
from h5store.urls import redact

T = TypeVar("T")
_Infos = dict[str, dict[str, Any]]  # what fsspec says of each file, by its path


def _retried(name: str, request: Callable[[], T], has_answered: bool) -> T:
    try:
        return retries.retried(request, has_answered)
    except Exception as error:  # each storage library has its own classes
        status = retries.status_of(error)
        if status is None or isinstance(error, FileNotFoundError):
            raise
        if retries.is_final(error):
            advice = "Check the address and your access to it, or download the file first."
        else:
            advice = "Run the command again later: it keeps its finished tasks."
    answer = f"{status} {responses.get(status, '')}".strip()
    raise DataError(f"{name}: the server answered HTTP {answer}. {advice}")


class RemoteFile(io.RawIOBase):
    """A remote file as ranged requests, so that a short reply cannot pass for its end."""

    def __init__(self, file: Input) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._file.size)
        if end <= start:
            return 0
        data = _retried(self._file.name, lambda: self._fetch(start, end), has_answered=True)
        buffer[: len(data)] = data
        self._position = end
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        file = self._file
        data: bytes = file.filesystem.cat_file(file.path, start=start, end=end)
        if len(data) == file.size:  # some web servers ignore ranges
            data = data[start:end]
        if len(data) != end - start:
            raise OSError(f"asked for {end - start} bytes and got {len(data)}")
        return data


def shown_name(filesystem: FileSystem, path: str) -> str:
    return redact(filesystem.unstrip_protocol(path))


def remote_sizes(filesystem: FileSystem, path: str) -> dict[str, int] | None:
    """Return the size of each file that a path, folder or glob names, or None for no match."""
    name = shown_name(filesystem, path)
    if "http" in filesystem.protocol:
        files = _web_file(filesystem, path, name)
    else:
        files = _retried(name, lambda: _objects(filesystem, path), has_answered=False)
    if files is None:
        return None
    if any(info["size"] is None for info in files.values()):
        raise UsageError(f"{name}: the server gives no size. Download the file first.")
    return {path: info["size"] for path, info in files.items() if not path.endswith("/")}


def _objects(filesystem: FileSystem, path: str) -> _Infos | None:
    try:
        matches = {path: filesystem.info(path)}
    except FileNotFoundError:
        matches = filesystem.glob(path, detail=True) if re.search(r"[*?\[]", path) else {}
    files: _Infos = {}
    for match, info in matches.items():
        if info["type"] == "directory":
            files.update(filesystem.find(match, detail=True))
        else:
            files[match] = info
    return files if matches else None


def _web_file(filesystem: FileSystem, url: str, name: str) -> _Infos | None:
    # The links on an index page may be only some of a folder's files, so they are not followed.
    cannot_list = UsageError(
        f"{name} names a folder or a pattern, and a web server cannot list its files. "
        "Give each file's URL, or download the folder first."
    )
    path = urlsplit(url).path
    try:
        info = _retried(name, lambda: filesystem.info(url), has_answered=False)
    except FileNotFoundError:
        if re.search(r"[*\[]|/$", path):
            raise cannot_list from None
        return None
    is_folder = urlsplit(info.get("url") or url).path[-1:] in ("/", "")
    if is_folder and info.get("mimetype") == "text/html":
        raise cannot_list
    return {url: info}
