"""Finish a store: write its manifest last, then delete what h5store wrote for an older one.

Locks cannot be relied on, so a job takes a turn: a folder that holds its draft of the manifest.
It takes away the turns of jobs with other drafts, and only then looks at the files. The manifest
is renamed out of the turn, and old files are renamed into it. So a job that has lost its turn,
however long ago it last looked, can neither publish nor delete.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator

import xxhash

from h5store.errors import StoreError
from h5store.format import manifest
from h5store.format.manifest import REPAIR, InputFile, Manifest, Shard
from h5store.storage.folder import WORK, Folder

_OURS = re.compile(f"{manifest.SHARD}|{manifest.REJECTED}|{manifest.INPUTS}|{manifest.TOKENIZER}")


def read_manifest(folder: Folder) -> Manifest | None:
    data = folder.read(manifest.NAME)
    return None if data is None else manifest.load(data, folder.show(manifest.NAME))


def read_side_file(folder: Folder, made: Manifest, name: str) -> bytes:
    """Return the checked content of one of a manifest's `files`."""
    data = folder.read(name)
    if data is None or xxhash.xxh3_64_hexdigest(data) != made.files[name]:
        state = "missing" if data is None else "damaged"
        raise StoreError(f"{folder.show(name)} is {state}. {REPAIR}")
    return data


def read_inputs(folder: Folder, made: Manifest) -> tuple[InputFile, ...]:
    """Return a store's inputs, which format 2 lists in a file of their own."""
    name = made.file(manifest.INPUTS)
    if name is None:
        return made.inputs
    return manifest.load_inputs(read_side_file(folder, made, name), folder.show(name))


def existing(folder: Folder, overwrite: bool) -> Manifest | None:
    """Return the store that is there. A damaged one may be overwritten, a stranger's file not."""
    try:
        return read_manifest(folder)
    except StoreError:
        if overwrite and any(map(_OURS.fullmatch, folder.sizes())):
            return None
        raise


def missing(shards: Iterable[Shard], sizes: dict[str, int]) -> list[str]:
    return [shard.name for shard in shards if sizes.get(shard.name) != shard.size]


def lost(folder: Folder, made: Manifest) -> list[str]:
    """Return the files of a store that are not there, and the shards of another size."""
    places = [os.path.split(name) for name in made.files]
    sizes = {inner: (folder / inner).sizes() for inner in {"", *(inner for inner, _ in places)}}
    gone = [os.path.join(inner, name) for inner, name in places if name not in sizes[inner]]
    return missing(made.shards, sizes[""]) + gone


def taken_over(folder: Folder) -> StoreError:
    return StoreError(f"Another job has taken over {folder.shown}, so this one stops.")


def publish(folder: Folder, made: Manifest, overwrite: bool) -> Manifest:
    """Make the store whole, and return its manifest as it was written."""
    if made.unit == "documents" and made.inputs:
        data = manifest.dump_inputs(made.inputs)
        hashed = xxhash.xxh3_64_hexdigest(data)
        name = f"inputs-{hashed}.json"
        folder.write(name, data)
        # It comes first, since the accounts for --reuse have a name of the same form.
        made = made.model_copy(update={"inputs": (), "files": {name: hashed} | made.files})
    with _turn(folder, manifest.dump(made)) as turn:
        old = None if overwrite else read_manifest(folder)
        if old and old.fingerprint != made.fingerprint:
            raise taken_over(folder)
        gone = lost(folder, made)
        if gone:
            raise StoreError(
                f"{folder.show(gone[0])} is missing, so the store cannot be finished. Check that "
                "all workers share this folder and no other job writes to it, and run this again."
            )
        try:
            folder.move(f"{turn}/{manifest.NAME}", manifest.NAME)
        except StoreError:
            if (folder / turn).sizes():
                raise
            raise taken_over(folder) from None
        _sweep(folder, folder.sizes(), made, turn)
    return made


def tidy(folder: Folder, names: Iterable[str] | None = None) -> None:
    """Delete those of h5store's files that are no part of the folder's store, if that can be."""
    with contextlib.suppress(StoreError), _turn(folder, b"") as turn:
        _sweep(folder, folder.sizes() if names is None else names, read_manifest(folder), turn)
    folder.remove_if_empty(WORK)


@contextlib.contextmanager
def _turn(folder: Folder, draft: bytes) -> Iterator[str]:
    same = f"turn-{xxhash.xxh3_64_hexdigest(draft)}-"  # equal jobs do each other no harm
    turn = f"{WORK}/{same}{secrets.token_hex(8)}"
    try:
        folder.write(f"{turn}/{manifest.NAME}", draft)
        for other in (folder / WORK).sizes():
            if other.startswith("turn-") and not other.startswith(same):
                folder.discard(f"{WORK}/{other}", turn)
        yield turn
    finally:
        with contextlib.suppress(StoreError):
            folder.remove(turn)


def _sweep(folder: Folder, names: Iterable[str], made: Manifest | None, turn: str) -> None:
    listed = [*(shard.name for shard in made.shards), *made.files] if made else []
    for name in set(names) - {name.split("/")[0] for name in listed}:
        if _OURS.fullmatch(name):
            folder.discard(name, turn)
