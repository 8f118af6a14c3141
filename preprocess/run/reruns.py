"""Compare a job with what its folder already holds: a finished store, or another job's work."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain

from h5store.errors import StoreError, UsageError
from h5store.format import manifest
from h5store.format.manifest import Manifest
from h5store.hashing import digest
from h5store.io import publish
from h5store.io.folder import WORK, Folder
from h5store.preprocess.jobs.base import changes
from h5store.preprocess.jobs.dependencies import dependencies_now
from h5store.preprocess.run import receipts
from h5store.preprocess.run.plan import RecordRun, Run
from h5store.preprocess.run.receipts import Claim, Covered
from h5store.preprocess.run.scheduler import digests
from h5store.preprocess.sources import Input

_ADVICE = "Pass --overwrite to replace it, or choose another --out."


def stores_in(run: Run, overwrite: bool) -> dict[str, Manifest]:
    """Return the finished stores that this job's would replace, by split."""
    stores = {}
    subfolders = [name for name, size in run.folder.sizes().items() if size < 0 and name != WORK]
    for name in ["", *subfolders]:
        if name in run.job.splits or not name:
            old = publish.existing(run.folder / name, overwrite)
        else:
            old = _earlier_split(run.folder, name)
        if old:
            stores[name] = old
    return stores


def _earlier_split(folder: Folder, name: str) -> Manifest | None:
    """Return the store in a subfolder, if `prepare` wrote it as one of its splits."""
    if os.path.islink(folder.path(name)):
        return None
    try:
        old = publish.read_manifest(folder / name)
    except StoreError:  # someone else's folder
        return None
    splits = old.settings.get("splits") if old else None
    return old if isinstance(splits, dict) and name in splits else None


def differences(run: Run, stores: Mapping[str, Manifest]) -> list[str]:
    """Say how finished stores differ from the ones that this job would make."""
    identity = run.claim.identity
    for old in stores.values():
        old_identity = old.summary.get("identity")
        if not isinstance(old_identity, dict):
            return ["it was not made by prepare"]
        changed = changes(old_identity, identity)
        if changed:
            return changed
    # The content of stores that are inputs is part of the identity.
    return _changed_files(run, stores) if isinstance(run, RecordRun) else []


def _changed_files(run: RecordRun, stores: Mapping[str, Manifest]) -> list[str]:
    old_inputs = [publish.read_inputs(run.folder / split, old) for split, old in stores.items()]
    for inputs in old_inputs:
        changed = _other_sizes(inputs, run.inputs)
        if changed:
            return changed
    if len(stores) < len(run.job.splits) and run.reads_once:
        return ["only some of its splits were finished"]
    pieces = _read_again(run) if run.job.has_dependencies else list(chain(*digests(run)))
    now = run.origin_files(pieces)
    for inputs in old_inputs:
        # Inputs that were only moved or renamed are the same inputs.
        edited = [new.path for was, new in zip(inputs, now, strict=True) if was.hash != new.hash]
        if edited:
            return _other_inputs(inputs, run.inputs, edited)
    if run.job.has_dependencies:
        hashed = digest([piece.dependencies for piece in pieces])
        what = "what the record function gives" if run.job.record_fn else "an image file"
        for old in stores.values():
            if "dependencies" not in old.summary:
                return [f"an older h5store made it, so {what} may have changed"]
            if old.summary["dependencies"] != hashed:
                return [f"{what} has changed"]
    return []


def _read_again(run: RecordRun) -> list[Covered]:
    """Hash each piece and what it depends on, in one pass, which is all that a generator allows."""
    return [
        Covered(
            input=piece.input,
            digest=piece.digest(),
            lines=0,
            dependencies=dependencies_now(run.job, piece, task.lines_before),
        )
        for task in run.tasks_to_run()
        for piece in task.pieces
    ]


def refusal(run: Run, changed: list[str], what: str) -> UsageError:
    return UsageError(f"{run.folder.shown} holds {what}: {'; '.join(changed)}. {_ADVICE}")


def lost(run: Run, stores: Mapping[str, Manifest]) -> list[str]:
    """Return the files that the stores lack."""
    folders = [(run.folder / name, old) for name, old in stores.items()]
    return [folder.show(name) for folder, old in folders for name in publish.lost(folder, old)]


def claim(run: Run) -> None:
    """Take the folder, unless it holds another job's finished tasks."""
    mine = run.claim
    old = receipts.read(run.folder, receipts.CLAIM, Claim)
    if old and not run.overwrite:
        changed = changes(old.identity, mine.identity) or _other_names(old.inputs, mine.inputs)
        if changed and any(name.startswith(old.key) for name in (run.folder / WORK).sizes()):
            raise refusal(run, changed, "an unfinished job with other inputs or settings")
    if old != mine:
        receipts.write(run.folder, receipts.CLAIM, mine)


def remove_others(run: Run, stores: Mapping[str, Manifest]) -> None:
    """After an overwrite, delete the splits that the new job does not have."""
    for name in stores.keys() - run.job.splits:
        folder = run.folder / name
        folder.remove(manifest.NAME)
        publish.tidy(folder)
        run.folder.remove_if_empty(name)


def _other_sizes(old: Sequence[manifest.InputFile], now: Sequence[Input]) -> list[str]:
    """Say what differs, as far as can be told without reading the inputs."""
    pairs = zip(old, now, strict=False)
    resized = [new.name for was, new in pairs if not new.rows and was.size != new.size]
    return _other_inputs(old, now, resized) if resized or len(old) != len(now) else []


def _other_inputs(
    old: Sequence[manifest.InputFile], now: Sequence[Input], edited: list[str]
) -> list[str]:
    renamed = _other_names([input.path for input in old], [input.name for input in now])
    return renamed or [f"the content of {_few(edited)} has changed"]


def _other_names(old: list[str], new: list[str]) -> list[str]:
    if old == new:
        return []
    was, now = set(old), set(new)
    gone = [name for name in old if name not in now]
    added = [name for name in new if name not in was]
    changed = []
    if gone:
        changed.append(f"the inputs now lack {_few(gone)}")
    if added:
        changed.append(f"the inputs now include {_few(added)}")
    return changed or ["the inputs are in another order"]


def _few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
