"""Compare a job with what its folder already holds: a finished store, or another job's work."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from h5store import manifest, publish
from h5store.errors import StoreError, UsageError
from h5store.folder import WORK
from h5store.manifest import Manifest
from h5store.preprocess import receipts, sources
from h5store.preprocess.finishing import described
from h5store.preprocess.job import Job
from h5store.preprocess.receipts import Claim, Covered
from h5store.preprocess.sources import Input

_HASHED = {"tokenizer", "chat_template", "record_fn"}
_ADVICE = "Pass --overwrite to replace it, or choose another --out."


def stores_in(job: Job, overwrite: bool) -> dict[str, Manifest]:
    """Return the finished stores that this job's would replace, by split."""
    found = {}
    for name in ["", *(name for name, size in job.folder.sizes().items() if size < 0)]:
        if name in job.splits or not name:
            if old := publish.existing(job.folder / name, overwrite):
                found[name] = old
        elif name != WORK:
            try:
                old = publish.read_manifest(job.folder / name)
            except StoreError:  # someone else's folder
                continue
            if old and name in (old.settings.get("splits") or ()):
                found[name] = old
    return found


def digests(job: Job, inputs: Sequence[Input]) -> list[list[Covered]]:
    """Hash every piece of every task."""

    def hashed(pieces: list[sources.Piece]) -> list[Covered]:
        return [Covered(input=piece.input, digest=piece.digest(), lines=0) for piece in pieces]

    found: list[list[Covered]] = []
    tasks = sources.plan(inputs, job.settings)
    with ThreadPoolExecutor() as threads:
        while some := list(islice(tasks, 8)):
            found += threads.map(hashed, some)
    return found


def differences(job: Job, inputs: Sequence[Input], stores: Mapping[str, Manifest]) -> list[str]:
    """Say how finished stores differ from the ones that this job would make."""
    for old in stores.values():
        if "identity" not in old.summary:
            return ["it was not made by prepare"]
        if found := _changed(old.summary["identity"], job.identity):
            return found
    if len(stores) < len(job.splits) and any(input.rows and input.rows.once for input in inputs):
        return ["only some of its splits were finished"]
    now = described(inputs, (piece for task in digests(job, inputs) for piece in task))
    for old in stores.values():
        if found := _other_names([i.path for i in old.inputs], [i.path for i in now]):
            if [i.hash for i in old.inputs] != [i.hash for i in now]:
                return found
        elif edited := [b.path for a, b in zip(old.inputs, now, strict=True) if a.hash != b.hash]:
            # One file's size moves the cuts in the others, so name those that grew or shrank.
            resized = [b.path for a, b in zip(old.inputs, now, strict=True) if a.size != b.size]
            return [f"the content of {_few(resized or edited)} has changed"]
    return []


def refusal(job: Job, found: list[str], what: str) -> UsageError:
    return UsageError(f"{job.folder.shown} holds {what}: {'; '.join(found)}. {_ADVICE}")


def check_whole(job: Job, stores: Mapping[str, Manifest]) -> None:
    for name, old in stores.items():
        folder = job.folder / name
        if lost := publish.missing(old.shards, folder.sizes()):
            raise StoreError(f"{folder.show(lost[0])} is missing or cut short. {_ADVICE}")


def claim(job: Job, inputs: Sequence[Input], overwrite: bool) -> None:
    """Take the folder, unless it holds another job's finished tasks."""
    mine = Claim(identity=job.identity, inputs=[input.name for input in inputs])
    old = receipts.read(job.folder, receipts.CLAIM, Claim)
    if old and not overwrite:
        found = _changed(old.identity, mine.identity) or _other_names(old.inputs, mine.inputs)
        if found and any(name.startswith(old.key) for name in (job.folder / WORK).sizes()):
            raise refusal(job, found, "an unfinished job with other inputs or settings")
    if old != mine:
        receipts.write(job.folder, receipts.CLAIM, mine)


def remove_others(job: Job, stores: Mapping[str, Manifest]) -> None:
    """After an overwrite, delete the splits that the new job does not have."""
    for name in stores.keys() - job.splits:
        folder = job.folder / name
        folder.remove(manifest.NAME)
        publish.sweep(folder, folder.sizes())
        job.folder.remove_if_empty(name)


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    # A later release may add settings. Theirs are then at their defaults, which are all falsy.
    return [
        f"{name} is another"
        if name in _HASHED
        else f"{name} was {was!r:.80}, and is now {now!r:.80}"
        for name in dict.fromkeys([*new, *old])
        if ((was := old.get(name)) or None) != ((now := new.get(name)) or None)
    ]


def _other_names(old: list[str], new: list[str]) -> list[str]:
    if old == new:
        return []
    was, now = set(old), set(new)
    gone, added = [n for n in old if n not in now], [n for n in new if n not in was]
    found = [f"the inputs now lack {_few(gone)}"] * bool(gone)
    found += [f"the inputs now include {_few(added)}"] * bool(added)
    return found or ["the inputs are in another order"]


def _few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
