"""Copy the documents of unchanged files from an earlier store, in place of tokenizing them.

Tasks are cut by the size of all inputs, so no shard can be counted on to recur, and documents are
copied one file at a time. What else came of a file is in the accounts that each store keeps.
"""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import accumulate, groupby
from operator import attrgetter
from typing import cast

import numpy as np
from pydantic import BaseModel

from h5store.core.samples import LINE
from h5store.errors import StoreError, UsageError
from h5store.format.manifest import InputFile
from h5store.hashing import canonical, digest
from h5store.packing.losses import Stats
from h5store.preprocess.documents.from_stores import read_documents
from h5store.preprocess.documents.source import (
    Block,
    Copy,
    Covered,
    DocumentSource,
    Rejected,
    TaskPiece,
    changes,
)
from h5store.preprocess.documents.tokenizing import Outcome
from h5store.preprocess.inputs.planner import FilePiece, Piece, pieces_of, total_weight
from h5store.preprocess.records.examples import Dropped
from h5store.shards.opening import open_hdf5
from h5store.source import Source
from h5store.storage.folder import Folder
from h5store.storage.publish import read_manifest


class UnreadableStoreError(StoreError):
    """The store that is reused has failed."""


class FileAccount(BaseModel):
    file: InputFile
    lines_before: int
    dependencies: str
    stats: dict[str, Stats]  # by split
    floats: list[str] = []


class Accounts(BaseModel):
    key: str  # see `DocumentSource.reuse_key`
    weight: int  # of all inputs, which decided where files were cut
    files: list[FileAccount]  # those that can be reused


def dump_accounts(source: DocumentSource, pieces: Sequence[Covered]) -> bytes:
    """Return the accounts of a finished job. They do not depend on what it reused."""
    files, accounts = source.origin_files(pieces), []
    firsts = list(accumulate((file.lines for file in files), initial=0))
    for number, group in groupby(pieces, attrgetter("input")):
        own, stats = list(group), {split: Stats() for split in source.splits}
        if any(piece.notices or piece.stats is None for piece in own):
            continue
        for piece in own:
            for split, counted in (piece.stats or {}).items():
                stats[split].add(counted)
        # A count of 0 is left out, since only a file that was tokenized would have it.
        stats = {name: Stats(*(+c for c in vars(one).values())) for name, one in stats.items()}
        account = FileAccount(
            file=files[number],
            lines_before=firsts[number],
            dependencies="".join(piece.dependencies for piece in own),
            stats=stats,
            floats=sorted({name for piece in own for name in piece.floats}),
        )
        accounts.append(account)
    whole = Accounts(key=source.reuse_key, weight=total_weight(source.inputs), files=accounts)
    return canonical(whole.model_dump(mode="json"))


class Reuse:
    """An earlier store, or one for each split. A UsageError says why it is of no use."""

    def __init__(self, source: DocumentSource, folder: Folder) -> None:
        if not source.reuse_key:
            raise UsageError(
                "--reuse is for records that become a store of documents, with no --seq-len, "
                "--shuffle or --limit, and no kept column whose first records are all null."
            )
        self._source, self._stores = source, {}
        for split in source.splits:
            old = read_manifest(folder / split)
            if old is None:
                raise UsageError(f"{(folder / split).shown} holds no store to reuse.")
            was, now = old.summary.get("identity", {}), source.recorded_identity
            if was.get("record_fn") and now.get("record_fn"):  # its results are compared by file
                was = was | {"record_fn": now["record_fn"]}
            changed = changes(was, now)
            if changed:
                raise UsageError(f"{folder.shown} cannot be reused: {'; '.join(changed)}.")
            self._stores[split] = store = open_hdf5(folder / split, old)
        self.name = store.manifest.summary.get("accounts", "")
        names = {store.manifest.summary.get("accounts") for store in self._stores.values()}
        accounts = names == {self.name} and Accounts.model_validate_json(store.side_file(self.name))
        if not accounts or accounts.key != source.reuse_key:
            raise UsageError(
                f"{folder.shown} cannot be reused: another version of h5store or another engine "
                "made it, or the first records now give a column another role or type. Leave "
                "--reuse out this time."
            )
        self._weight, self._weight_now = accounts.weight, total_weight(source.inputs)
        self._by_path = {account.file.path: account for account in accounts.files}
        self._by_name = {_name(one.file.path, one.file.size): one for one in accounts.files}
        self._rejected = defaultdict[tuple[str, str], Rejected](list)
        for split, store in self._stores.items():
            for record in store.rejected():
                error = Dropped(record["message"], record["reason"])
                self._rejected[split, record["file"]].append((record["line"], error))
        self._surveyed: dict[int, dict[int, range]] = {}

    def copy_for(self, given: TaskPiece) -> Copy | None:
        """Return what a task may copy in place of a piece."""
        piece = cast(Piece, given)
        source, input = self._source, self._source.inputs[piece.input]
        old = self._by_path.get(input.name) or self._by_name.get(_name(input.name, input.size))
        if old is None or not input.path or input.size != old.file.size:
            return None
        has_bad = any(stats.counts["bad_records"] for stats in old.stats.values())
        if has_bad and source.settings.on_error == "fail":
            return None
        if piece.input not in self._surveyed:
            self._surveyed[piece.input] = self._survey(piece, old.file)
        if self._surveyed[piece.input]:
            expected, lines = None, self._surveyed[piece.input][piece.start]
        elif _is_whole(piece):  # the task compares it by itself
            expected, lines = (old.file.hash, old.dependencies), range(old.file.lines)
        else:
            return None
        accounts = [Block(s, old.stats[s], self._rejected[s, old.file.path]) for s in old.stats]
        lines = range(old.lines_before + lines.start, old.lines_before + lines.stop)
        return Copy(self._stores, lines, [] if piece.start else accounts, old.floats, expected)

    def _survey(self, piece: Piece, old: InputFile) -> dict[int, range]:
        """Return each piece's lines by its start, for an unchanged file that is or was cut."""
        source, input = self._source, self._source.inputs[piece.input]
        then = partial(pieces_of, piece.input, input, self._weight)
        if source.depends_on or (_is_whole(piece) and _is_whole(next(iter(then())))):
            return {}
        if digest([one.digest() for one in then()]) != old.hash:
            return {}
        if _is_whole(piece):
            return {0: range(old.lines)}
        lines, before = {}, 0
        for last in pieces_of(piece.input, input, self._weight_now):
            lines[last.start] = range(before, before + last.count_lines())
            before = lines[last.start].stop
        return lines | {last.start: range(lines[last.start].start, old.lines)}


def _is_whole(piece: Piece) -> bool:
    return isinstance(piece, FilePiece) and piece.section is None


def _name(path: str, size: int) -> tuple[object, ...]:
    """What must stay the same of a file that has moved. Folders such as lang=en are columns."""
    return size, os.path.basename(path), *re.findall(r"[^/]*=[^/]*/", path)


def copied_blocks(source: DocumentSource, copy: Copy, lines_before: int) -> Iterator[Block]:
    """Yield what came of some lines in the earlier store, as lines of a task."""
    for split, counted, rejected, _ in copy.accounts:
        stats = deepcopy(counted)
        stats.dropped.subtract(error.reason for _, error in rejected)  # they are counted anew
        yield Block(split, stats, [(lines_before + line, error) for line, error in rejected])
    for split, store in copy.stores.items():
        try:
            numbers = np.arange(*(_up_to(store, n) for n in (copy.lines.start, copy.lines.stop)))
            for read, documents in read_documents(store, numbers, source.marks, store.columns):
                for name, column in documents.columns.items():
                    if column.values.dtype.kind == "f" and name not in copy.floats:
                        documents.columns[name] = column._replace(values=column.values.astype(int))
                documents.marks[LINE] += lines_before - copy.lines.start
                yield Block(split, Stats(), [], partial(Outcome, documents, read, [], Stats()))
        except StoreError as error:
            raise UnreadableStoreError(f"{error} Or leave --reuse out.") from None


def _up_to(store: Source, line: int) -> int:
    """Count the documents of a store's first lines."""
    return bisect_right(range(len(store)), line, key=lambda n: store.origins(n, n + 1).lines[0])
