"""List the files that a path, folder, glob or URL names."""

import glob
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from h5store.errors import UsageError
from h5store.preprocess.sources.remote import remote_sizes, shown_name
from h5store.preprocess.sources.streams import read_errors
from h5store.urls import is_url, redact


class Entry(NamedTuple):
    name: str
    path: str  # absolute, within its file system
    size: int


class Listing(NamedTuple):
    entries: list[Entry]  # sorted by name
    filesystem: Any  # None for local files


def is_inside(path: str, folder: str | None) -> bool:
    return folder is not None and f"{path}/".startswith(folder.rstrip("/") + "/")


def local_path(given: str) -> str:
    return os.path.expanduser(given.removeprefix("file://"))


def _walk(name: str, exclude: str | None, hidden: bool, above: tuple[str, ...]) -> Iterator[Entry]:
    real = os.path.realpath(name)
    if is_inside(real, exclude) or real in above:  # a link may lead back up
        return
    if os.path.isdir(name):
        for child in os.listdir(name):
            path = os.path.join(name, child)
            if hidden or not child.startswith("."):
                yield from _walk(path, exclude, hidden, (*above, real))
            elif not is_inside(os.path.realpath(path), exclude):
                yield Entry(path, "", 0)  # only to be named: a folder such as .git is not entered
    elif os.path.isfile(name):
        yield Entry(name, real, os.path.getsize(name))
    else:
        kind = "a pipe or device" if os.path.exists(name) else "a broken link"
        raise UsageError(f"{name} is {kind}. Inputs are read more than once: give a real file.")


def _list_local(given: str, exclude: str | None, hidden: bool) -> Listing | None:
    path = local_path(given)
    if exclude:
        exclude = os.path.realpath(local_path(exclude))
    if os.path.lexists(path):
        matches = [path]
    else:
        matches = glob.glob(path, recursive=True, include_hidden=hidden)
    if not matches:
        return None
    # A set, as "**" matches both a folder and what is in it.
    entries = {entry for name in matches for entry in _walk(name, exclude, hidden, ())}
    return Listing(sorted(entries), None)


def _list_remote(given: str, exclude: str | None, storage: dict[str, Any]) -> Listing | None:
    import fsspec

    if given.lower().startswith(("http://", "https://")):  # or ranges would count gzip's bytes
        headers = {"Accept-Encoding": "identity"} | storage.get("headers", {})
        storage = storage | {"headers": headers}
    filesystem, path = fsspec.url_to_fs(given, **storage)
    filesystem.invalidate_cache()  # a listing from earlier in this process may be stale
    sizes = remote_sizes(filesystem, path)
    if sizes is None:
        return None
    if exclude and is_url(exclude):
        exclude = shown_name(filesystem, filesystem._strip_protocol(exclude))
    entries = [Entry(shown_name(filesystem, path), path, size) for path, size in sizes.items()]
    return Listing(sorted(one for one in entries if not is_inside(one.name, exclude)), filesystem)


def list_files(
    given: str, exclude: str | None, hidden: bool, storage: dict[str, Any] | None
) -> Listing:
    """List all but what lies under `exclude`. Local hidden folders are entered only if `hidden`."""
    name = redact(given)
    with read_errors(name, "Check the address and your access to it."):
        if is_url(given) and not given.startswith("file://"):
            listing = _list_remote(given, exclude, storage or {})
        else:
            listing = _list_local(given, exclude, hidden)
    if listing is None:
        raise UsageError(f"{name}: no such file or folder. Check the path.")
    return listing
