"""Turn what the user names (paths, folders, globs, URLs, data sets, iterables) into inputs."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from h5store.errors import UsageError
from h5store.preprocess.inputs import hugging_face, selection
from h5store.preprocess.inputs.formats.registry import FORMATS
from h5store.preprocess.inputs.input import (
    FileSystem,
    Input,
    Notices,
    ReadOptions,
    Rows,
    StorageOptions,
    is_conversation,
)
from h5store.preprocess.inputs.streams import COMPRESSED, opened, read_errors, requested
from h5store.urls import is_url, redact

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Given one of these words, load_dataset would read whatever is in the current folder.
_BUILDERS = {"json", "csv", "text", "parquet", "arrow", "xml", "hdf5", "webdataset", "imagefolder"}
_SAVED_DATASET_FILE = re.compile(r"(state|dataset_info|dataset_dict)\.json$|\.arrow$")


class Entry(NamedTuple):
    name: str
    path: str  # absolute, within its file system
    size: int


Listing = tuple[list[Entry], FileSystem]  # sorted by name
_Infos = dict[str, dict[str, Any]]  # what fsspec says of each file, by its path


def _is_inside(path: str, folder: str | None) -> bool:
    return folder is not None and f"{path}/".startswith(folder.rstrip("/") + "/")


def _local_path(given: str) -> str:
    return os.path.expanduser(given.removeprefix("file://"))


def _walk(name: str, exclude: str | None, hidden: bool, above: tuple[str, ...]) -> Iterator[Entry]:
    real = os.path.realpath(name)
    if _is_inside(real, exclude) or real in above:  # a link may lead back up
        return
    if os.path.isdir(name):
        for child in os.listdir(name):
            path = os.path.join(name, child)
            if hidden or not child.startswith("."):
                yield from _walk(path, exclude, hidden, (*above, real))
            elif not _is_inside(os.path.realpath(path), exclude):
                yield Entry(path, "", 0)  # only to be named: a folder such as .git is not entered
    elif os.path.isfile(name):
        yield Entry(name, real, os.path.getsize(name))
    else:
        kind = "a pipe or device" if os.path.exists(name) else "a broken link"
        raise UsageError(f"{name} is {kind}. Inputs are read more than once: give a real file.")


def _list_local(given: str, exclude: str | None, hidden: bool) -> Listing | None:
    """List all but what lies under `exclude`. Hidden folders are entered only if `hidden`."""
    path = _local_path(given)
    if exclude:
        exclude = os.path.realpath(_local_path(exclude))
    if os.path.lexists(path):
        matches = [path]
    else:
        matches = glob.glob(path, recursive=True, include_hidden=hidden)
    if not matches:
        return None
    # A set, as "**" matches both a folder and what is in it.
    entries = {entry for name in matches for entry in _walk(name, exclude, hidden, ())}
    return sorted(entries), None


def _list_remote(given: str, exclude: str | None, storage: StorageOptions) -> Listing | None:
    import fsspec

    if given.lower().startswith(("http://", "https://")):  # or ranges would count gzip's bytes
        headers = {"Accept-Encoding": "identity"} | storage.get("headers", {})
        storage = storage | {"headers": headers}
    filesystem, path = fsspec.url_to_fs(given, **storage)
    filesystem.invalidate_cache()  # a listing from earlier in this process may be stale

    def shown(path: str) -> str:
        return redact(filesystem.unstrip_protocol(path))

    name = shown(path)
    if "http" in filesystem.protocol:
        files = _web_file(filesystem, path, name)
    else:
        files = requested(name, lambda: _objects(filesystem, path), has_answered=False)
    if files is None:
        return None
    if any(info["size"] is None for info in files.values()):
        raise UsageError(f"{name}: the server gives no size. Download the file first.")
    if exclude and is_url(exclude):
        exclude = shown(filesystem._strip_protocol(exclude))
    sizes = {path: info["size"] for path, info in files.items() if not path.endswith("/")}
    entries = [Entry(shown(path), path, size) for path, size in sizes.items()]
    return sorted(entry for entry in entries if not _is_inside(entry.name, exclude)), filesystem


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
        info = requested(name, lambda: filesystem.info(url), has_answered=False)
    except FileNotFoundError:
        if re.search(r"[*\[]|/$", path):
            raise cannot_list from None
        return None
    is_folder = urlsplit(info.get("url") or url).path[-1:] in ("/", "")
    if is_folder and info.get("mimetype") == "text/html":
        raise cannot_list
    return {url: info}


def _is_hub_name(given: str) -> bool:
    if given.startswith("hf:"):
        return not is_url(given)
    if selection.has_data_suffix(given) or given.lower().endswith(COMPRESSED) or given in _BUILDERS:
        return False
    return bool(_HUB_NAME.fullmatch(given)) and not os.path.lexists(given)


def names_a_file(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if len(item.split()) == 1 and ("/" in item or selection.has_data_suffix(item)):
        return True
    return os.sep in item.strip("/.") and os.path.exists(item)


def names_files(items: Iterable[object]) -> bool:
    """Tell a list of paths from a list of texts."""
    return all(map(names_a_file, items))


def _is_source(item: object) -> bool:
    """Tell an item that names more inputs from one that is a record."""
    if hugging_face.is_dataset(item):
        return True
    if isinstance(item, Mapping) or is_conversation(item):
        return False
    return isinstance(item, (str, os.PathLike, Iterable))


def _saved_datasets(entries: list[Entry]) -> list[str]:
    """Return the folders that `save_to_disk` wrote, outermost first."""
    names = {entry.name for entry in entries}
    return sorted(
        folder
        for folder, base in map(os.path.split, names)
        if base == "dataset_dict.json"
        or (base == "state.json" and f"{folder}/dataset_info.json" in names)
    )


@dataclass
class _Finder:
    options: ReadOptions
    exclude: str | None
    storage: StorageOptions | None
    notices: Notices = field(default_factory=Notices)

    def expand(self, source: object) -> Iterator[Input]:
        if isinstance(source, str) and _is_hub_name(source):
            yield hugging_face.from_name(source, self.options, self.storage)
        elif isinstance(source, (str, os.PathLike)):
            yield from self._from_path(os.fspath(source))
        elif hugging_face.is_dataset(source):
            yield hugging_face.from_object("<dataset>", source, self.options)
        elif (
            isinstance(source, Iterable)
            and not isinstance(source, (Mapping, bytes))
            and not hasattr(source, "columns")  # a data frame iterates over its column names
        ):
            yield from self._from_iterable(source)
        else:
            raise UsageError(
                f"A {type(source).__name__} cannot be an input. Pass paths, a Hugging Face data "
                "set, or an iterable of dicts (one for each record)."
            )

    def _from_iterable(self, source: Iterable[object]) -> Iterator[Input]:
        rows = Rows(source)
        head = list(islice(rows.preview(), 1))
        if not head:
            raise UsageError("No input: the list or iterable is empty. Pass paths or records.")
        if not _is_source(head[0]):
            yield Input("<records>", 0, "records", self.options, rows=rows)
            return
        for item in sorted(rows, key=str) if isinstance(source, (set, frozenset)) else rows:
            yield from self.expand(item)

    def _from_path(self, given: str) -> Iterator[Input]:
        name, exclude = redact(given), self.exclude
        with read_errors(name, "Check the address and your access to it."):
            if is_url(given) and not given.startswith("file://"):
                listing = _list_remote(given, exclude, self.storage or {})
            else:
                listing = _list_local(given, exclude, selection.wants_hidden(self.options))
        if listing is None:
            raise UsageError(f"{name}: no such file or folder. Check the path.")
        entries, filesystem = listing
        if not entries and exclude and os.path.realpath(given) == os.path.realpath(exclude):
            return  # on a rerun, the shell's own `data/*` names the output folder too
        if not entries:
            where = f" outside the output folder {redact(exclude)}" if exclude else ""
            raise UsageError(f"{name} holds no data files{where}. Check the paths.")
        contents = selection.Contents(name, self.options)
        saved_folders = _saved_datasets(entries)
        loaded = set()
        for entry in self._data_files(name, entries):
            folder = next((one for one in saved_folders if _is_inside(entry.name, one)), None)
            if folder is None:
                file = self._file(entry, filesystem)
                contents.add(file)
                yield file
                continue
            if not _SAVED_DATASET_FILE.search(entry.name):
                raise UsageError(
                    f"{entry.name} is no part of the saved data set around it. Pass --include "
                    "'*.arrow' to leave it out, and name it as an input if it is to be read too."
                )
            if folder not in loaded:
                loaded.add(folder)
                yield hugging_face.from_disk(folder, self.options, self.storage)
        contents.finish()

    def _data_files(self, name: str, entries: list[Entry]) -> list[Entry]:
        """Leave out what a folder or a wildcard brought in that is not data."""
        typed = _local_path(name)
        if [entry.name for entry in entries] == [typed]:
            return entries
        is_folder = _is_inside(os.path.dirname(entries[0].name), typed)
        before_wildcard = re.split(r"[*?]", typed)[0]
        start = len(typed) if is_folder else before_wildcard.rfind("/") + 1
        kept = []
        left_out = Notices()
        for entry in entries:
            path = entry.name[start:].lstrip("/")
            reason = selection.reason_to_leave_out(path, self.options)
            # In an archive, --include chooses among the files inside.
            if reason and self.options.include and selection.is_plain_archive(path):
                reason = None
            if reason:
                left_out.note(entry.name, *reason)
            else:
                kept.append(entry)
        if kept:
            self.notices.extend(left_out)
            return kept
        if not is_folder and not self.options.include:
            return [entry for entry in entries if entry.path]  # the pattern can mean nothing else
        raise UsageError(f"{name} holds no data files. {' '.join(map(str, left_out))}")

    def _file(self, entry: Entry, filesystem: FileSystem) -> Input:
        format = selection.format_by_name(entry.name, self.options)
        file = Input(entry.name, entry.size, format or "", self.options, entry.path, filesystem)
        if format is None:
            with opened(file) as raw:
                file = replace(file, format=selection.format_by_content(file, raw))
        describe = FORMATS[file.format].describe if file.format in FORMATS else None
        if describe:
            with opened(file) as raw:
                return describe(file, raw)
        return file


def _refuse_repeats(inputs: list[Input]) -> None:
    seen: dict[str, Input] = {}
    for input in inputs:
        if input.name.startswith("<"):  # an object in memory
            continue
        is_local_file = input.path and not input.filesystem
        first = seen.setdefault(input.path if is_local_file else input.name, input)
        if first is not input:
            also = "" if first.name == input.name else f" (also as {first.name})"
            raise UsageError(f"{input.name} is among the inputs twice{also}. Name it once.")


def _refuse_unused_options(inputs: list[Input], options: ReadOptions) -> None:
    formats = {input.format for input in inputs}
    for option in ("split", "dataset_config", "streaming"):
        if getattr(options, option) and hugging_face.DATASET not in formats:
            raise UsageError(
                f"--{option.replace('_', '-')} is for Hugging Face data sets, and no input is one. "
                "Leave it out, or write hf:FOLDER to load a local folder as a data set."
            )
    for option in sorted({option for format in FORMATS.values() for option in format.options}):
        takers = [name for name, format in FORMATS.items() if option in format.options]
        if getattr(options, option) and formats.isdisjoint([*takers, selection.ARCHIVE]):
            raise UsageError(
                f"--{option.replace('_', '-')} is for {' and '.join(takers)} files, and no input "
                "is one. Leave it out, or name the files' format with --format."
            )


def find_inputs(
    source: object,
    options: ReadOptions,
    *,
    exclude: str | None = None,
    storage_options: StorageOptions | None = None,
) -> list[Input]:
    """Return the inputs that `source` names, in order. Nothing under `exclude` is one."""
    finder = _Finder(options, exclude and os.fspath(exclude), storage_options)
    inputs = list(finder.expand(source))
    if not inputs:
        raise UsageError("The only input is the output folder. Choose another --out.")
    _refuse_repeats(inputs)
    _refuse_unused_options(inputs, options)
    files = [input for input in inputs if input.path]
    selection.refuse_held_out_files(files)
    selection.refuse_copies(files)
    selection.refuse_saved_twice(files)
    inputs[0].notices.extend(finder.notices)
    return inputs
