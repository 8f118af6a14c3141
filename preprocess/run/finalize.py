"""From all the receipts of a job to its manifests."""

import contextlib
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import xxhash

from h5store.core.schema import ColumnInfo
from h5store.errors import DataError, StoreError
from h5store.format import manifest
from h5store.format.manifest import Manifest
from h5store.packing.losses import Stats
from h5store.preprocess.documents.source import recorded_settings
from h5store.preprocess.run import receipts
from h5store.preprocess.run.receipts import Receipt, Run
from h5store.storage import publish
from h5store.storage.folder import WORK, Folder


class _Results:
    """The receipts of all tasks, read together."""

    def __init__(self, run: Run, done: list[Receipt]) -> None:
        self._folder, self._done = run.folder, done
        self.inputs = run.source.origin_files(piece for receipt in done for piece in receipt.pieces)
        self._input_starts = list(accumulate((i.lines for i in self.inputs[:-1]), initial=0))
        lines = (sum(piece.lines for piece in receipt.pieces) for receipt in done[:-1])
        self._first_lines = list(accumulate(lines, initial=0))  # of all inputs, before each task

    def stats(self, split: str) -> Stats:
        total = Stats()
        for receipt in self._done:
            total.add(receipt.outputs[split].stats)
        return total

    def shards(self, split: str) -> tuple[manifest.Shard, ...]:
        return tuple(
            shard.model_copy(update={"first_line": first_line})
            for receipt, first_line in zip(self._done, self._first_lines, strict=False)
            for shard in receipt.outputs[split].shards
        )

    @property
    def columns(self) -> list[ColumnInfo]:
        """The types that each task found, in all splits, so that the splits agree."""
        outputs = (output for receipt in self._done for output in receipt.outputs.values())
        return [info for output in outputs for info in output.columns]

    def check_types(self) -> None:
        """Refuse a kept column to which two tasks gave different types."""
        seen: dict[str, tuple[str, str]] = {}
        for receipt, first_line in zip(self._done, self._first_lines, strict=False):
            for name, (kind, line) in receipt.new_types.items():
                place = "{}, line {}".format(*self._origin(first_line + line))
                earlier_kind, earlier_place = seen.setdefault(name, (kind, place))
                if kind != earlier_kind:
                    raise DataError(
                        f"{place}: the column {name!r} holds {kind} here, and {earlier_kind} in "
                        f"{earlier_place}. Give it one type, or leave it out of --keep-columns."
                    )

    def rejected(self, split: str) -> Iterator[dict[str, object]]:
        for receipt, first_line in zip(self._done, self._first_lines, strict=False):
            for line, reason, message in self._read_rejected(receipt.outputs[split].rejected):
                file, line = self._origin(first_line + line)
                yield {"file": file, "line": line, "reason": reason, "message": message}

    def _origin(self, line: int) -> tuple[str, int]:
        """Return the file and line for a line among all inputs."""
        number = bisect_right(self._input_starts, line - 1) - 1
        return self.inputs[number].path, line - self._input_starts[number]

    def _read_rejected(self, hashed: str) -> list[tuple[int, str, str]]:
        if not hashed:
            return []
        name = receipts.rejected_name(hashed)
        data = self._folder.read(name) or b""
        if xxhash.xxh3_64_hexdigest(data) != hashed:
            self._folder.remove(name)
            raise StoreError(f"{self._folder.show(name)} is damaged. Run the command again.")
        return sorted(map(json.loads, data.splitlines()))


def finish(run: Run, done: list[Receipt]) -> dict[str, Manifest]:
    """Publish the manifest of each split, and return them."""
    source, results = run.source, _Results(run, done)
    stats = {split: results.stats(split) for split in source.splits}
    for split in source.splits:
        if not stats[split].counts["rows"]:
            raise _nothing_kept(run, split, stats[split], next(results.rejected(split), None))
    results.check_types()
    tokenizer_files = source.tokenizer_files()
    settings = recorded_settings(source.settings)
    pieces = [piece for receipt in done for piece in receipt.pieces]
    account = source.account(pieces, ", ".join(sorted({receipt.engine for receipt in done})))
    notes = {"file_notes": account.notes} if account.notes else {}
    manifests = {}
    for split in source.splits:
        folder = run.folder / split
        files = {}
        for name, data in tokenizer_files.items():
            folder.write(name, data)
            files[name] = xxhash.xxh3_64_hexdigest(data)
        warnings = stats[split].warnings(source.fit, flags=True) | account.warnings
        summary = account.about | stats[split].summary() | {"warnings": list(warnings.values())}
        if warnings:
            summary["warning_codes"] = list(warnings)
        manifests[split] = Manifest.of(
            source.schema,
            results.shards(split),
            compact=source.settings.compact,
            compress=source.settings.compress,
            columns=results.columns,
            settings=settings,
            summary=summary | notes,
            inputs=results.inputs,
            files=files | _write_rejected(folder, results.rejected(split)),
        )
    for split, whole in manifests.items():
        if not run.holds_claim():
            raise publish.taken_over(run.folder)
        manifests[split] = publish.publish(run.folder / split, whole, run.overwrite)
    return manifests


def clean_up(run: Run) -> None:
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
    clean_up(run)
    for name in filter(None, run.source.splits):
        run.folder.remove_if_empty(name)
    return DataError(text)
