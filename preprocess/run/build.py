"""Compare a job with what its folder holds, do what is left, and publish the manifests."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain

import xxhash

from h5store.core.runs import Partition
from h5store.errors import DataError, Error, StoreError, UsageError
from h5store.format import manifest
from h5store.format.manifest import Manifest
from h5store.hashing import digest
from h5store.packing.losses import Stats
from h5store.preprocess.documents.reuse import dump_accounts
from h5store.preprocess.documents.source import changes, recorded_settings
from h5store.preprocess.inputs.input import Input, few
from h5store.preprocess.inputs.reading import read_once
from h5store.preprocess.run import receipts, scheduler
from h5store.preprocess.run.executors import Pool
from h5store.preprocess.run.receipts import Claim, Receipt, Run
from h5store.preprocess.run.scheduler import Part
from h5store.storage import publish
from h5store.storage.folder import WORK, Folder

_log = logging.getLogger("h5store")
Manifests = dict[str, Manifest]  # by split
_ADVICE = "Pass --overwrite to replace it, or choose another --out."


def build(run: Run, part: Part, pool: Pool) -> Manifests:
    """Return the manifests once the stores are whole, and none while other parts are at work."""
    before = _stores_in(run, run.overwrite)
    lost = _lost(run, before)
    if _is_up_to_date(run, before, lost, part):
        _log.info("%s is up to date.", run.folder.shown)
        return _tidied(run, before)
    try:
        _claim(run)
        _log.info("Recognised %s.", run.source.recognised)
        done, count = scheduler.run_tasks(run, part, pool)
        if len(done) < count:
            done = scheduler.all_receipts(run, count)
        if len(done) < count:
            return _finished_by_another(run, before, lost)
        manifests = _finish(run, done)
        _remove_others(run, before)
    except StoreError:  # an equal job that ends first deletes this one's work
        manifests = _finished_by_another(run, before, lost)
        if not manifests:
            raise
        return manifests
    return _tidied(run, manifests)


def _is_up_to_date(run: Run, stores: Manifests, lost: list[str], part: Part) -> bool:
    """Compare the job with the finished stores, and refuse to replace them unasked."""
    # A late part of an array must not start again what the others have finished.
    late_part = part.of > 1 and not lost
    if not stores or (run.overwrite and not late_part):
        return False
    changed = _differences(run, stores)
    if changed and not run.overwrite:
        raise _refusal(run, changed, "a store of other inputs or settings")
    if changed or stores.keys() != set(run.source.splits):
        return False
    if lost:
        raise StoreError(f"{lost[0]} is missing or cut short. Pass --overwrite to mend it.")
    return True


def _finished_by_another(run: Run, before: Manifests, lost: list[str]) -> Manifests:
    with contextlib.suppress(Error):
        now = _stores_in(run, overwrite=True)
        new = now.keys() == set(run.source.splits) and (now != before or lost)
        if new and not _lost(run, now) and not _differences(run, now):
            return _tidied(run, now)
    return {}


def _tidied(run: Run, stores: Manifests) -> Manifests:
    if run.holds_claim(or_nobody=True):  # else an overwrite is under way
        _clean_up(run)
    return stores


def _stores_in(run: Run, overwrite: bool) -> Manifests:
    """Return the finished stores that this job's would replace, by split."""
    stores = {}
    subfolders = [name for name, size in run.folder.sizes().items() if size < 0 and name != WORK]
    for name in ["", *subfolders]:
        if name in run.source.splits or not name:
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


def _differences(run: Run, stores: Manifests) -> list[str]:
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
    return _changed_files(run, stores) if run.source.inputs else []


def _refusal(run: Run, changed: list[str], what: str) -> UsageError:
    return UsageError(f"{run.folder.shown} holds {what}: {'; '.join(changed)}. {_ADVICE}")


def _lost(run: Run, stores: Manifests) -> list[str]:
    """Return the files that the stores lack."""
    folders = [(run.folder / name, old) for name, old in stores.items()]
    return [folder.show(name) for folder, old in folders for name in publish.lost(folder, old)]


def _claim(run: Run) -> None:
    """Take the folder, unless it holds another job's finished tasks."""
    mine = run.claim
    old = receipts.read(run.folder, receipts.CLAIM, Claim)
    if old and not run.overwrite:
        changed = changes(old.identity, mine.identity) or _other_names(old.inputs, mine.inputs)
        if changed and any(name.startswith(old.key) for name in (run.folder / WORK).sizes()):
            raise _refusal(run, changed, "an unfinished job with other inputs or settings")
    if old != mine:
        receipts.write(run.folder, receipts.CLAIM, mine)


def _remove_others(run: Run, stores: Manifests) -> None:
    """After an overwrite, delete the splits that the new job does not have."""
    for name in stores.keys() - run.source.splits:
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
    return renamed or [f"the content of {few(edited)} has changed"]


def _other_names(old: list[str], new: list[str]) -> list[str]:
    if old == new:
        return []
    was, now = set(old), set(new)
    gone = [name for name in old if name not in now]
    added = [name for name in new if name not in was]
    changed = []
    if gone:
        changed.append(f"the inputs now lack {few(gone)}")
    if added:
        changed.append(f"the inputs now include {few(added)}")
    return changed or ["the inputs are in another order"]


def _changed_files(run: Run, stores: Manifests) -> list[str]:
    source = run.source
    old_inputs = [publish.read_inputs(run.folder / split, old) for split, old in stores.items()]
    for inputs in old_inputs:
        changed = _other_sizes(inputs, source.inputs)
        if changed:
            return changed
    if len(stores) < len(source.splits) and read_once(source.inputs):
        return ["only some of its splits were finished"]
    pieces = list(chain(*scheduler.cover_all(run, dependencies=True)))
    now = source.origin_files(pieces)
    for inputs in old_inputs:
        # Inputs that were only moved or renamed are the same inputs.
        edited = [new.path for was, new in zip(inputs, now, strict=True) if was.hash != new.hash]
        if edited:
            return _other_inputs(inputs, source.inputs, edited)
    if not source.depends_on:
        return []
    for old in stores.values():
        if "dependencies" not in old.summary:
            return [f"an older h5store made it, so {source.depends_on} may have changed"]
        if old.summary["dependencies"] != digest([piece.dependencies for piece in pieces]):
            return [f"{source.depends_on} has changed"]
    return []


def _finish(run: Run, done: list[Receipt]) -> Manifests:
    """Publish the manifest of each split, from the receipts of all tasks."""
    source, results = run.source, _Results(run, done)
    stats = {split: results.stats(split) for split in source.splits}
    for split in source.splits:
        if not stats[split].counts["rows"]:
            raise _nothing_kept(run, split, stats[split], next(results.rejected(split), None))
    results.check_types()
    side_files = dict(source.tokenizer_files())
    about = {}
    if source.reuse_key:
        accounts = dump_accounts(source, results.pieces)
        about["accounts"] = f"inputs-{xxhash.xxh3_64_hexdigest(accounts)}.json"
        side_files[about["accounts"]] = accounts
    if run.reuse:
        copied = {piece.input for piece in results.pieces if piece.copied}
        _log.info("Reused the documents of %d of %d files.", len(copied), len(source.inputs))
    hashes = {name: xxhash.xxh3_64_hexdigest(data) for name, data in side_files.items()}
    account = source.account(results.pieces, ", ".join(sorted({one.engine for one in done})))
    # The types that each task found, in all splits, so that the splits agree.
    columns = [info for one in done for output in one.outputs.values() for info in output.columns]
    manifests = {}
    for split in source.splits:
        folder = run.folder / split
        for name, data in side_files.items():
            folder.write(name, data)
        warnings = stats[split].warnings(source.fit, flags=True) | account.warnings
        summary = account.about | about | stats[split].summary()
        summary["warnings"] = list(warnings.values())
        if warnings:
            summary["warning_codes"] = list(warnings)
        if account.notes:
            summary["file_notes"] = account.notes
        manifests[split] = Manifest.of(
            source.schema,
            results.shards(split),
            compact=source.settings.compact,
            compress=source.settings.compress,
            columns=columns,
            settings=recorded_settings(source.settings),
            summary=summary,
            inputs=results.inputs,
            files=hashes | _write_rejected(folder, results.rejected(split)),
        )
    for split, whole in manifests.items():
        if not run.holds_claim():
            raise publish.taken_over(run.folder)
        manifests[split] = publish.publish(run.folder / split, whole, run.overwrite)
    return manifests


class _Results:
    """The receipts of all tasks, read together."""

    def __init__(self, run: Run, done: list[Receipt]) -> None:
        self._folder = run.folder
        self.pieces = [piece for receipt in done for piece in receipt.pieces]
        self.inputs = run.source.origin_files(self.pieces)
        self._input_lines = Partition.of(file.lines for file in self.inputs)
        lines = (sum(piece.lines for piece in receipt.pieces) for receipt in done)
        # Each receipt, with the lines of all inputs before its task.
        self._done = list(zip(done, accumulate(lines, initial=0), strict=False))

    def stats(self, split: str) -> Stats:
        total = Stats()
        for receipt, _ in self._done:
            total.add(receipt.outputs[split].stats)
        return total

    def shards(self, split: str) -> tuple[manifest.Shard, ...]:
        return tuple(
            shard.model_copy(update={"first_line": first_line})
            for receipt, first_line in self._done
            for shard in receipt.outputs[split].shards
        )

    def check_types(self) -> None:
        """Refuse a kept column to which two tasks gave different types."""
        seen: dict[str, tuple[str, str]] = {}
        for receipt, first_line in self._done:
            for name, (kind, line) in receipt.new_types.items():
                place = "{}, line {}".format(*self._origin(first_line + line))
                earlier_kind, earlier_place = seen.setdefault(name, (kind, place))
                if kind != earlier_kind:
                    raise DataError(
                        f"{place}: the column {name!r} holds {kind} here, and {earlier_kind} in "
                        f"{earlier_place}. Give it one type, or leave it out of --keep-columns."
                    )

    def rejected(self, split: str) -> Iterator[dict[str, object]]:
        for receipt, first_line in self._done:
            hashed = receipt.outputs[split].rejected
            if not hashed:
                continue
            name = receipts.rejected_name(hashed)
            data = self._folder.read(name) or b""
            if xxhash.xxh3_64_hexdigest(data) != hashed:
                self._folder.remove(name)
                raise StoreError(f"{self._folder.show(name)} is damaged. Run the command again.")
            for line, reason, message in sorted(map(json.loads, data.splitlines())):
                file, line = self._origin(first_line + line)
                yield {"file": file, "line": line, "reason": reason, "message": message}

    def _origin(self, line: int) -> tuple[str, int]:
        """Return the file and line for a line among all inputs."""
        number, offset = self._input_lines.locate(line - 1)
        return self.inputs[number].path, offset + 1


def _clean_up(run: Run) -> None:
    """Delete the job's work. Its receipts go last: until then, a rerun knows to do this again."""
    for split in dict.fromkeys([*run.source.splits, ""]):
        folder = run.folder / split
        if WORK in folder.sizes():
            publish.tidy(folder)
            with contextlib.suppress(StoreError):
                folder.remove(WORK)


def _write_rejected(folder: Folder, rejected: Iterable[dict[str, object]]) -> dict[str, str]:
    hasher = xxhash.xxh3_64()
    with folder.draft("rejected.jsonl") as file:
        for record in rejected:
            data = json.dumps(record).encode() + b"\n"
            hasher.update(data)
            file.write(data)
        if not file.tell():
            return {}
        name = f"rejected-{hasher.hexdigest()}.jsonl"
        folder.publish(file, name)
    return {name: hasher.hexdigest()}


def _nothing_kept(run: Run, split: str, stats: Stats, first: dict[str, object] | None) -> DataError:
    """Explain, and take back the job's files, so that other settings can be tried at once."""
    what = f"No document fell in the split {split!r}" if split else "No document was kept"
    reasons = ", ".join(f"{count:,} {why}" for why, count in stats.dropped.items() if count)
    text = f"{what}, so no store was written" + (f" (dropped: {reasons})." if reasons else ".")
    if first:
        text += f" The first: {first['file']}, line {first['line']}: {first['message']}."
    if stats.counts["without_any_target"]:
        text += " Check its labels and masks: -100 and 0 mark the tokens that are no targets."
    elif run.source.settings.seq_len and any(stats.tokens_dropped.values()):
        text += f" --seq-len is {run.source.settings.seq_len}; raise it."
    elif split:
        text += " Raise its ratio."
    _clean_up(run)
    for name in filter(None, run.source.splits):
        run.folder.remove_if_empty(name)
    return DataError(text)
