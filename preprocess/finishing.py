"""From all the receipts of a job to its manifests."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import xxhash

from h5store import manifest, publish
from h5store.errors import DataError, StoreError
from h5store.folder import WORK, Folder
from h5store.hashing import digest
from h5store.manifest import Manifest
from h5store.preprocess import receipts
from h5store.preprocess import tokenizer as tokenizers
from h5store.preprocess.job import Job
from h5store.preprocess.receipts import Claim, Covered, Receipt
from h5store.preprocess.sources import Input
from h5store.preprocess.tally import Tally
from h5store.schema import Schema


def described(inputs: Sequence[Input], pieces: Iterable[Covered]) -> tuple[manifest.Input, ...]:
    parts: list[list[Covered]] = [[] for _ in inputs]
    for piece in pieces:
        parts[piece.input].append(piece)
    return tuple(
        manifest.Input(
            path=input.name,
            size=input.size,
            lines=sum(piece.lines for piece in own),
            hash=digest([piece.digest for piece in own]),
        )
        for input, own in zip(inputs, parts, strict=True)
    )


def finish(job: Job, inputs: Sequence[Input], done: list[Receipt], loaded: Any) -> None:
    tallies = {split: Tally() for split in job.splits}
    for receipt in done:
        for split, output in receipt.outputs.items():
            tallies[split].add(output.tally)
    read = described(inputs, (piece for receipt in done for piece in receipt.pieces))
    before = list(accumulate((sum(piece.lines for piece in r.pieces) for r in done), initial=0))
    for split, tally in tallies.items():
        if not tally.counts["rows"]:
            raise _nothing_kept(job, split, tally, read, done, before)
    tokenizer_files = tokenizers.saved_files(loaded, job.template_text)
    settings = job.settings.model_dump(mode="json", exclude={"workers"})
    about = {
        "recognised": str(job.columns),
        "engine": ", ".join(sorted({receipt.engine for receipt in done})),
        "identity": job.identity,
        "probe_ids": " ".join(map(str, job.tokenizer.probe_ids)),
    }
    warnings = []
    if loaded is not None and tokenizers.differs_from_its_file(loaded, job.tokenizer):
        warnings.append(
            "transformers gives other ids than this tokenizer's tokenizer.json does by itself. "
            "The store has transformers' ids."
        )

    def check() -> None:
        claim = receipts.read(job.folder, receipts.CLAIM, Claim)
        if not claim or claim.identity != job.identity:
            raise StoreError(f"Another job has taken over {job.folder.shown}, so this one stops.")

    found = {}
    for split, tally in tallies.items():
        folder = job.folder / split
        for name, data in tokenizer_files.items():
            folder.write(name, data)
        files = {name: xxhash.xxh3_64_hexdigest(data) for name, data in tokenizer_files.items()}
        own = tally.warnings(settings, job.fit.supervised, job.fit.layout) + warnings
        found[split] = Manifest(
            **{name: getattr(job.schema, name) for name in Schema.model_fields},
            compact=job.settings.compact,
            settings=settings,
            summary=about | tally.summary() | {"warnings": own},
            inputs=read,
            files=files | _write_rejected(folder, _rejected(job, split, read, done, before)),
            shards=tuple(
                shard.model_copy(update={"first_line": lines})
                for receipt, lines in zip(done, before, strict=False)
                for shard in receipt.outputs[split].shards
            ),
        )
    for split, whole in found.items():
        publish.publish(job.folder / split, whole, check)
    for split in {*job.splits, ""}:
        (job.folder / split).remove(WORK)


def _rejected(
    job: Job, split: str, read: Sequence[manifest.Input], done: list[Receipt], before: list[int]
) -> Iterable[dict[str, Any]]:
    firsts = list(accumulate((input.lines for input in read[:-1]), initial=0))
    for receipt, lines in zip(done, before, strict=False):
        if not (hashed := receipt.outputs[split].rejected):
            continue
        name = receipts.rejected_name(hashed)
        data = job.folder.read(name) or b""
        if xxhash.xxh3_64_hexdigest(data) != hashed:
            job.folder.remove(name)
            raise StoreError(f"{job.folder.show(name)} is damaged. Run the command again.")
        for line, reason, message in sorted(map(json.loads, data.splitlines())):
            at = bisect_right(firsts, lines + line - 1) - 1
            where = {"file": read[at].path, "line": lines + line - firsts[at]}
            yield where | {"reason": reason, "message": message}


def _write_rejected(folder: Folder, rejected: Iterable[dict[str, Any]]) -> dict[str, str]:
    hasher = xxhash.xxh3_64()
    with folder.draft("rejected.jsonl") as file:
        for record in rejected:
            hasher.update(data := json.dumps(record).encode() + b"\n")
            file.write(data)
        if not file.tell():
            return {}
        name = f"rejected-{hasher.hexdigest()}.jsonl"
        folder.publish(file, name)
    return {name: hasher.hexdigest()}


def _nothing_kept(
    job: Job,
    split: str,
    tally: Tally,
    read: Sequence[manifest.Input],
    done: list[Receipt],
    before: list[int],
) -> DataError:
    """Explain, and take back the job's files, so that other settings can be tried at once."""
    what = f"No document fell in the split {split!r}" if split else "No document was kept"
    reasons = ", ".join(f"{count:,} {why}" for why, count in tally.dropped.items() if count)
    text = f"{what}, so no store was written" + (f" (dropped: {reasons})." if reasons else ".")
    for first in _rejected(job, split, read, done, before):
        text += f" The first: {first['file']}, line {first['line']}: {first['message']}."
        break
    if any(tally.tokens_dropped.values()):
        text += f" --seq-len is {job.settings.seq_len}; raise it."
    elif split:
        text += " Raise its ratio."
    for name in {*job.splits, ""}:
        folder = job.folder / name
        if manifest.NAME not in (sizes := folder.sizes()):
            publish.sweep(folder, sizes)
        folder.remove(WORK)
    return DataError(text)
