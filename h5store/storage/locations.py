"""From the path or URL that a user gives to the folder that it names."""

import os
import re

from h5store.errors import UsageError
from h5store.storage.folder import Folder, Location, StorageOptions
from h5store.storage.remote import RemoteFolder
from h5store.urls import is_url, redact

# What is left of a URL that went through pathlib, or a chain that ends in a plain path.
_BROKEN_URL = re.compile(r"([a-z][a-z0-9]+)(:/|::)")


def folder_at(location: Location, storage_options: StorageOptions | None = None) -> Folder:
    path = os.fspath(location).removeprefix("file://")
    if not is_url(path):
        _refuse_broken_url(path)
        return Folder(path)
    if re.match(r"[^?]*::[A-Za-z][\w+.-]*://", path):
        raise _chain_error(path)
    return RemoteFolder(path, dict(storage_options or {}))


def _refuse_broken_url(path: str) -> None:
    """A store that is meant for a bucket must not end up in a local folder called `s3:`."""
    match = _BROKEN_URL.match(path)
    if not match or os.path.exists(path):
        return
    from fsspec import available_protocols

    protocol, separator = match.groups()
    if protocol not in available_protocols():
        return
    if separator == "::":
        raise _chain_error(path)
    url = redact(f"{protocol}://{path[match.end() :]}")
    raise UsageError(
        f"The path {url.replace('://', ':/', 1)} looks like a URL that lost a slash, as it does in "
        f"a pathlib.Path. Pass the string {url!r}, or start a local path with ./"
    )


def _chain_error(url: str) -> UsageError:
    # fsspec's caches would serve an old manifest or receipt, and do not check what they keep.
    return UsageError(
        f"{redact(url)} is a chain of file systems, which cannot hold a store. Name the store "
        f"itself, as in {redact(url.rpartition('::')[2])}. To read it through a local copy, pass "
        "cache_dir."
    )
