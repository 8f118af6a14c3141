"""Finish a store: write its manifest last, then delete what h5store wrote for an older one."""

import re
from collections.abc import Callable, Iterable

from h5store import manifest
from h5store.errors import StoreError
from h5store.folder import Folder
from h5store.manifest import Manifest, Shard

_OURS = re.compile(f"{manifest.SHARD}|{manifest.REJECTED}|{manifest.TOKENIZER}")


def read_manifest(folder: Folder) -> Manifest | None:
    data = folder.read(manifest.NAME)
    return None if data is None else manifest.load(data, folder.show(manifest.NAME))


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


def publish(folder: Folder, found: Manifest, check: Callable[[], None] = lambda: None) -> None:
    """Make the store whole. `check` raises if another job has taken over the folder."""
    sizes = folder.sizes()  # before the check, so that no file of a later job is deleted
    check()
    if lost := missing(found.shards, sizes):
        raise StoreError(
            f"{folder.show(lost[0])} went missing before the store was finished. If no other job "
            "is writing to this folder, run this one again."
        )
    folder.write(manifest.NAME, manifest.dump(found))
    kept = {shard.name for shard in found.shards} | {name.split("/")[0] for name in found.files}
    sweep(folder, sizes.keys() - kept)


def sweep(folder: Folder, names: Iterable[str]) -> None:
    for name in filter(_OURS.fullmatch, names):
        folder.remove(name)
