"""Stores as a source of documents, which are not tokenized again."""

import contextlib
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from h5store.core.conditions import Condition
from h5store.core.runs import Mask, in_steps
from h5store.core.samples import START, Column, Fields, Samples, Tokens, unify_columns
from h5store.core.schema import ColumnInfo, Schema, layout_of
from h5store.display.text import counted
from h5store.errors import DataError, Error, UsageError
from h5store.format import manifest
from h5store.format.manifest import InputFile
from h5store.hashing import Indices, digest
from h5store.interop.token_files import megatron
from h5store.opening import open_store
from h5store.packing.fit import WRAPPED, rules_of
from h5store.packing.losses import Stats
from h5store.packing.truncation import EMPTY
from h5store.preprocess.documents.source import (
    AT_HOME,
    Account,
    Block,
    Covered,
    DocumentSource,
    Rejected,
    SplitChooser,
    Task,
    TaskReader,
    deciding_settings,
    fit_of,
    fitted_schema,
    with_fit,
)
from h5store.preprocess.documents.tokenizing import fit_documents, rules_for
from h5store.preprocess.inputs.benchmarks import read_items
from h5store.preprocess.inputs.input import StorageOptions
from h5store.preprocess.records.examples import Dropped
from h5store.preprocess.settings import Settings, flag
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.source import Source, TokenSource, documents_of
from h5store.storage.locations import folder_at
from h5store.tokenizer import unpacked
from h5store.urls import is_url
from h5store.validation import suggest
from h5store.views.contamination import decontaminate
from h5store.views.contents import unique
from h5store.views.joined import record_differences
from h5store.views.view import View
from h5store.views.where import filtered

NOT_CHOSEN, REPEATED = "left out by --where", "a copy of an earlier document"
CONTAMINATED = "contaminated"
_FOR_STORES = {
    *("where", "shuffle", "splits", "keep_columns", "compress", "workers", "on_error"),
    *("seq_len", "packing", "overlong", "target_seq_len", "compact", "tokenizer"),
    *("unique", "decontaminate"),
}
_LINES_IN_A_ROW_STORE = 2**32  # a shard of rows keeps lines in 32 bits
_SIGNATURE = re.compile(rb'\s*\{\s*"format":\s*"h5store"')
_SHUFFLED_TOKENS = 1 << 27  # a task that shuffles takes several shards, to mix more documents
_AT_ONCE = 1 << 16  # documents whose lengths and columns are read together
_BLOCK_TOKENS = 1 << 20
_BLOCK_DOCUMENTS_WITH_IMAGES = 64


@dataclass(frozen=True)
class StorePiece:
    """Some samples of a store, which hold whole documents."""

    input: int
    name: str
    size: int
    store: Source
    first: int
    stop: int
    tokens: int
    lines_before: int  # in the files that the earlier stores came from
    # By a document's place in the piece:
    repeated: Mask | None = None
    contaminated: Mapping[int, str] = field(default_factory=dict)  # the item that it holds

    def digest(self) -> str:
        """What the stores hold is part of the source's identity, so only the place is needed."""
        return digest(self.first, self.stop)


@dataclass(frozen=True, kw_only=True)
class StoredDocuments(DocumentSource):
    stores: Sequence[Source] = field(metadata=AT_HOME)
    columns: dict[str, ColumnInfo]  # all that are kept, or that the condition needs
    kept: tuple[str, ...]
    left_out: tuple[str, ...]  # columns that rows cannot hold
    condition: Condition | None
    # By a document's number in all the stores:
    repeated: Mask | None = field(metadata=AT_HOME)
    contaminated: Mapping[int, str] = field(metadata=AT_HOME)

    def tasks(self) -> Iterator[Task]:
        """A task a shard keeps the cuts, and so the fingerprint of a plain copy."""
        most = -1 if self.settings.shuffle is None else _SHUFFLED_TOKENS
        pieces: list[StorePiece] = []
        number = tokens = stop = 0
        numbers = np.array(list(self.contaminated), np.int64)
        for piece in _pieces(self.stores):
            if self.repeated is not None:
                first, stop = stop, stop + piece.stop - piece.first
                own = numbers[slice(*numbers.searchsorted([first, stop]))].tolist()
                items = {document - first: self.contaminated[document] for document in own}
                piece = replace(piece, repeated=self.repeated[first:stop], contaminated=items)
            if pieces and tokens + piece.tokens > most:
                yield Task(number, pieces)
                number, pieces, tokens = number + 1, [], 0
            pieces.append(piece)
            tokens += piece.tokens
        yield Task(number, pieces)

    def reader(self, task: Task, fast: bool) -> TaskReader:
        return _StoreReader(self, task)

    def origin_files(self, pieces: Iterable[Covered]) -> tuple[InputFile, ...]:
        return tuple(file for store in self.stores for file in _origin_files(store))

    def account(self, pieces: Sequence[Covered], engine: str) -> Account:
        notes = []
        if self.left_out:
            notes.append(f"Rows hold no columns, so {', '.join(self.left_out)} were left out.")
        return Account({"recognised": self.recognised, "identity": self.identity}, {}, notes)


class _StoreReader(TaskReader):
    """The documents' lines count from the first file, so no task adds any to the next one's."""

    def __init__(self, source: StoredDocuments, task: Task) -> None:
        super().__init__(source, task)
        self._source, self._pieces = source, cast(Sequence[StorePiece], task.pieces)
        self._split_of = SplitChooser(source.settings.splits) if source.settings.splits else None
        self._name, self._line, self._split = "", -1, ""  # of the last document

    def place(self, line: int) -> str:
        return f"A document of {self._name}"

    def blocks(self) -> Iterator[Block]:
        for piece in self._pieces:
            self._name = piece.name
            yield from self._of_rows(piece) if piece.store.width else self._of_documents(piece)

    def _of_rows(self, piece: StorePiece) -> Iterator[Block]:
        for documents in _read_concat_rows(piece.store, piece.first, piece.stop):
            infos, size = self._source.columns, documents.size
            nulls = {name: Column.nulls(info, size) for name, info in infos.items()}
            chosen, others = self._choose(nulls, documents.sequences[0].lengths)
            documents.marks["line"] += piece.lines_before
            yield others
            yield from self._by_split(documents.take(chosen))

    def _of_documents(self, piece: StorePiece) -> Iterator[Block]:
        source, store = self._source, piece.store
        kept = [name for name in source.kept if name in store.columns]
        names = source.condition.names if source.condition else ()
        infos = {name: store.columns.get(name, source.columns[name]) for name in names}
        for numbers in in_steps(piece.first, piece.stop, _AT_ONCE):
            columns = store.read(numbers, Fields(tokens=False, columns=infos)).columns
            chosen, others = self._choose(columns, store.lengths(numbers))
            yield others
            if piece.repeated is not None:
                chosen, others = self._clean(piece, numbers, chosen)
                yield others
            for read, documents in read_documents(store, numbers[chosen], source.marks, kept):
                lines = documents.marks["line"] if store.inputs else read + 1
                documents.marks["line"] = lines + piece.lines_before
                yield from self._by_split(documents)

    def _choose(self, columns: dict[str, Column], lengths: Indices) -> tuple[Indices, Block]:
        """Return the places of the documents that are kept, and a block that counts the others."""
        source, chosen, stats = self._source, np.ones(len(lengths), bool), Stats()
        if source.condition:
            chosen &= source.condition.test(columns, lengths)
            stats.dropped[NOT_CHOSEN] = int((~chosen).sum())
        if source.settings.seq_len is not None:  # other programs' files may hold empty documents
            stats.dropped[EMPTY] = int((chosen & (lengths == 0)).sum())
            chosen &= lengths > 0
        stats.counts["records"] = int((~chosen).sum())
        return np.flatnonzero(chosen), Block(source.splits[0], stats, [])

    def _clean(self, piece: StorePiece, numbers: Indices, chosen: Indices) -> tuple[Indices, Block]:
        """Do as `_choose`, for --unique and --decontaminate."""
        assert piece.repeated is not None
        places, rejected = numbers[chosen] - piece.first, Rejected()
        repeated, contaminated = piece.repeated[places], np.isin(places, [*piece.contaminated])
        for place in places[contaminated].tolist():
            document = piece.first + place
            [line] = piece.store.origins(document, document + 1).lines.tolist() or [document + 1]
            error = Dropped(piece.contaminated[place], CONTAMINATED)
            rejected.append((piece.lines_before + line, error))
        count = int(repeated.sum())
        stats = Stats(Counter(records=count + len(rejected)), Counter({REPEATED: count}))
        return chosen[~(repeated | contaminated)], Block(self._source.splits[0], stats, rejected)

    def _by_split(self, documents: Samples) -> Iterator[Block]:
        """A document's ids pick its split. Neighbours from one line, as turns are, share one."""
        splits = np.full(documents.size, "", object)
        if self._split_of and documents.size:
            tokens, lines = documents.sequences[0], documents.marks["line"].tolist()
            for number, ids in enumerate(np.split(tokens.ids.astype(np.uint32), tokens.starts[1:])):
                if lines[number] != self._line:
                    self._line, self._split = lines[number], self._split_of(ids)
                splits[number] = self._split
        for split in self._source.splits:
            numbers = np.flatnonzero(splits == split)
            if len(numbers):
                make = partial(fit_documents, documents.take(numbers), self._source.fit)
                yield Block(split, Stats(Counter(records=len(numbers))), [], make)


def read_documents(
    store: Source, numbers: Indices, marks: Sequence[str], columns: Iterable[str]
) -> Iterator[tuple[Indices, Samples]]:
    """Yield the documents in blocks of a bounded size, each with its part of `numbers`.

    Marks that the store does not keep are left out.
    """
    ends = np.cumsum(store.lengths(numbers))
    kept = tuple(filter(documents_of(store, "prepare").keeps, marks))
    infos = {name: store.columns[name] for name in columns}
    fields = Fields(marks=kept, columns=infos, images=bool(store.schema.images))
    most = _BLOCK_DOCUMENTS_WITH_IMAGES if store.schema.images else len(numbers)
    first = 0
    while first < len(numbers):
        before = ends[first - 1] if first else 0
        stop = min(int(ends.searchsorted(before + _BLOCK_TOKENS)) + 1, first + most)
        yield numbers[first:stop], store.read(numbers[first:stop], fields)
        first = stop


def _read_concat_rows(store: Source, first: int, stop: int) -> Iterator[Samples]:
    """Yield the documents in some `concat` rows, which start and end with a whole document."""
    assert store.width and store.manifest
    [width] = store.width
    # Only text was given special tokens, which truncation then keeps.
    wrapped = int(store.manifest.summary.get("identity", {}).get("task", "text") == "text")
    step = max(1, _BLOCK_TOKENS // width)
    held: list[Tokens] = []  # from the start of a document that may go on in the next rows
    lines: list[int] = []
    for rows in in_steps(first, stop, step):
        [tokens], is_last = store.read(rows, Fields()).sequences, rows[-1] + 1 == stop
        held.append(Tokens(tokens.ids.astype(np.uint32), tokens.flags, np.zeros(0, int)))
        for row, first_flags in zip(rows.tolist(), tokens.flags[tokens.starts], strict=True):
            lines += store.origins(row, row + 1).lines.tolist()[0 if first_flags & START else 1 :]
        if not is_last and not (tokens.flags & START).any():
            continue
        ids, flags, _ = Tokens.join(held)
        edges = np.flatnonzero(flags & START)
        if is_last:
            edges = np.append(edges, len(ids))
        end, count = edges[-1], len(edges) - 1
        held = [Tokens(ids[end:], flags[end:], np.zeros(0, int))]
        marks = {"line": np.array(lines[:count], np.int64), WRAPPED: np.full(count, wrapped)}
        lines = lines[count:]
        yield Samples((Tokens(ids[:end], flags[:end], np.diff(edges)),), marks, [], {})


def _pieces(stores: Sequence[Source]) -> Iterator[StorePiece]:
    lines = 0
    for number, store in enumerate(stores):
        samples = store.shards.edges.tolist()
        tokens = cast(TokenSource, store).token_shards.edges.tolist()
        cuts = list(range(len(samples)))
        if store.width and store.manifest:  # a document may go on in its task's next shard
            tasks = [shard.name.split("-")[1] for shard in store.manifest.shards]
            cuts = [0, *(n for n in cuts[1:-1] if tasks[n] != tasks[n - 1]), len(tasks)]
        for first, stop in pairwise(cuts):
            count = tokens[stop] - tokens[first]
            place = samples[first], samples[stop], count, lines
            yield StorePiece(number, store.path, count * _id_size(store), store, *place)
        lines += sum(file.lines for file in _origin_files(store))


def _origin_files(store: Source) -> tuple[InputFile, ...]:
    """Return the files that a store came from. If it names none, its documents are its lines."""
    if store.inputs:
        return store.inputs
    size = store.tokens * _id_size(store)
    return (InputFile(path=store.path, size=size, lines=len(store), hash=store.fingerprint),)


def _id_size(store: Source) -> int:
    ids = layout_of(store.schema).id_fields(store.schema)[0]
    return ids.stored[1].itemsize


def stored_documents(
    settings: Settings, stores: Sequence[Source], storage_options: StorageOptions
) -> StoredDocuments:
    schema = _document_schema(stores[0])
    for store in stores[1:]:
        differences = record_differences(schema, _document_schema(store))
        if differences:
            raise UsageError(
                f"{stores[0].path} and {store.path} cannot be one store: {'; '.join(differences)}. "
                "Prepare each alone, and load them as a Mixture."
            )
    _refuse_settings(settings, stores, schema)
    fit = fit_of(settings, schema.layout, rules_of(schema))
    settings = with_fit(settings, fit)
    names = list(dict.fromkeys(name for store in stores for name in store.columns))
    kept = tuple(names) if settings.keep_columns is None else settings.keep_columns
    left_out: tuple[str, ...] = ()
    if settings.seq_len is not None:
        kept, left_out = (), kept
    condition = None if settings.where is None else Condition(settings.where)
    needed = [*kept, *(condition.names if condition else ())]
    columns = {name: _column_info(name, stores, names) for name in needed}
    if condition:  # an expression that compares the wrong types fails before any task starts
        nulls = {name: Column.nulls(info, 0) for name, info in columns.items()}
        condition.test(nulls, np.zeros(0, np.int64))
    repeated, contaminated = _unwanted(settings, stores, storage_options)
    identity = deciding_settings(settings) | {
        "tokenizer": schema.tokenizer and schema.tokenizer.fingerprint,
        "input_store": digest(list(map(_content_digest, stores))),
    }
    if settings.decontaminate:  # its files may be edited or moved
        identity["decontaminate"] = digest(list(contaminated))
    kind = "store" if any(store.manifest for store in stores) else "token file"
    return StoredDocuments(
        settings=settings,
        schema=fitted_schema(settings, schema, fit),
        fit=fit,
        identity=identity,
        recognised=f"the documents of {counted(len(stores), kind)}",
        size=sum(piece.size for piece in _pieces(stores)),
        names=[store.path for store in stores],
        decode=stores[0].decode if schema.tokenizer else None,
        tokenizer_files=stores[0].tokenizer_files,
        stores=stores,
        columns=columns,
        kept=kept,
        left_out=left_out,
        condition=condition,
        repeated=repeated,
        contaminated=contaminated,
    )


def _unwanted(
    settings: Settings, stores: Sequence[Source], storage_options: StorageOptions
) -> tuple[Mask | None, dict[int, str]]:
    """Find the copies and the contaminated among the documents that --where keeps."""
    if not (settings.unique or settings.decontaminate):
        return None, {}
    view = View.beside([View(store) for store in stores])
    repeated, contaminated = np.zeros(view.size, bool), {}
    if settings.where is not None:
        view = view.picked(filtered(view, settings.where))
    if settings.unique:
        view, repeated[:] = view.picked(unique(view)), True
        for _, documents in view.steps():
            repeated[documents] = False
    if settings.decontaminate:
        files = [[name] for name in settings.decontaminate]  # as inputs, never texts
        for found in decontaminate(view, read_items(files, storage_options))[1]:
            message = "it holds {}, line {}: ".format(*found["item_origin"])
            contaminated[found["index"]] = f"{message}{found['item']!r:.200}"
    return repeated, contaminated


def _document_schema(store: Source) -> Schema:
    """Return the schema of a store's whole documents."""
    schema = Schema(**{name: getattr(store.schema, name) for name in Schema.model_fields})
    if schema.unit == "documents":
        return schema
    assert schema.tokenizer
    # Rows do not record which special tokens truncation must keep, but their tokenizer knows.
    with unpacked(store) as folder:
        loaded = tokenizers.load(folder, trust_remote_code=False) if os.listdir(folder) else None
        rules = rules_for(tokenizers.describe(loaded, schema.tokenizer.name), "text", plain=True)
    changes = {"unit": "documents", "packing": "none", "details": rules.details()}
    return schema.with_widths([1]).model_copy(update=changes)


def _content_digest(store: Source) -> str:
    """Name all that a store holds. Its fingerprint leaves out columns and origins."""
    if store.manifest:
        return digest([(shard.hash, shard.first_line) for shard in store.manifest.shards])
    return store.fingerprint


def _refuse_settings(settings: Settings, stores: Sequence[Source], schema: Schema) -> None:
    path = stores[0].path
    name = min(settings.model_dump(exclude_defaults=True).keys() - _FOR_STORES, default=None)
    if name:
        raise UsageError(f"{flag(name)} is for records, and {path} is a store. Leave it out.")
    own = schema.tokenizer.name if schema.tokenizer else None
    if settings.tokenizer not in ("", own):
        raise UsageError(
            f"{path} is a store, whose ids are not made again, so leave --tokenizer out. For "
            "another tokenizer, prepare its source files."
        )
    if settings.seq_len is None:
        return
    if schema.tokenizer is None:
        raise UsageError(
            f"Rows need a pad id, and {path} names no tokenizer. Import its files with --tokenizer."
        )
    lines = sum(file.lines for store in stores for file in _origin_files(store))
    if lines >= _LINES_IN_A_ROW_STORE:
        raise UsageError(
            f"The stores came from {lines:,} lines, which is more than one store of rows can "
            "name as origins. Leave --seq-len out, and pack the documents when loading."
        )


def _column_info(name: str, stores: Sequence[Source], names: list[str]) -> ColumnInfo:
    holders = [store for store in stores if name in store.columns]
    if not holders:
        raise UsageError(
            f"{stores[0].path} has no column {name!r}{suggest(name, names)}. Its columns are: "
            f"{', '.join(names) or 'none'}."
        )
    info = holders[0].columns[name]
    for store in holders[1:]:
        try:
            [info] = unify_columns([info, store.columns[name]])
        except DataError as error:
            raise DataError(f"{store.path} differs from the stores before it. {error}") from None
    return info


def find_stores(
    inputs: object, tokenizer: str, storage_options: StorageOptions
) -> list[Source] | None:
    """Open the stores that `inputs` names, or return None if it names other things."""
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if items and isinstance(getattr(items[0], "store", None), Source):
        raise UsageError(
            "A dataset or a view cannot be prepared. Pass its store, and choose among the "
            "documents with where= or splits=."
        )
    if not items or not isinstance(items[0], Source | str | os.PathLike):
        return None
    # Asking a server about each of many files would be slow, so the first decides.
    first = _stores_named(items[0], storage_options)
    options = storage_options if first else None
    named = [first, *(_stores_named(item, options) for item in items[1:])]
    if not any(named):
        return None
    if not all(named):
        store, other = next(filter(None, named))[0], items[list(map(bool, named)).index(False)]
        raise UsageError(
            f"{getattr(store, 'path', store)} is a store and {other!s:.200} is not. Prepare the "
            "other inputs first, and then pass both stores."
        )
    stores: list[Source] = []
    for item in (item for some in named for item in some):
        for_ids = tokenizer if tokenizer and _is_megatron(item) else None
        stores += _parts(open_store(item, tokenizer=for_ids, storage_options=storage_options))
    for store in stores:
        _check_usable(store)
    return stores


def _stores_named(item: object, storage_options: StorageOptions | None) -> Sequence[Source | str]:
    """Return the stores that one input stands for. Without options, URLs are not looked at."""
    if isinstance(item, Source):
        return [item]
    if not isinstance(item, str | os.PathLike):
        return []
    path = os.fspath(item)
    if is_url(path):
        may_be_folder = "*" not in path and "." not in path.rpartition("/")[2][-8:]
        asked = storage_options is not None and may_be_folder
        return [path] if asked and _has_manifest(path, storage_options) else []
    paths: Iterable[str] = [path]
    if glob.has_magic(path) and not os.path.exists(path):
        paths = glob.iglob(os.path.expanduser(path))
    stores = []
    for one in paths:
        if not _is_megatron(one) and not _has_manifest(one, None):
            return []
        stores.append(one)
    return sorted(stores)


def _is_megatron(item: object) -> bool:
    if not isinstance(item, str) or not item.endswith(megatron.INDEX):
        return False
    return os.path.isfile(item.removesuffix(megatron.INDEX) + ".bin")


def _has_manifest(path: str, storage_options: StorageOptions | None) -> bool:
    """A folder of data may have a manifest.json of its own."""
    with contextlib.suppress(Error, ValueError):  # whoever reads it as files says what is wrong
        return bool(_SIGNATURE.match(folder_at(path, storage_options).read(manifest.NAME) or b""))
    return False


def _parts(store: Source) -> list[Source]:
    if len(store.children) > 1:
        return [part for inner in store.children for part in _parts(inner)]
    return [store]


def _check_usable(store: Source) -> None:
    if not layout_of(store.schema).sequences:
        raise UsageError(f"{store.path} holds no token documents, so prepare cannot read it.")
    if store.blank:
        raise UsageError(
            f"without() only blanks the documents of {store.path} while they are loaded. To erase "
            "them, pass the store's path with where=, or prepare its source files without them."
        )
    concat = store.manifest and store.schema.packing == "concat"
    if not concat and store.width is not None:
        raise UsageError(
            f"{store.path} holds finished rows, whose documents may have been cut or dropped. "
            "Only a store of documents, or of concat rows as it lies on disk, can be an input. "
            "Prepare its source files again, without --seq-len."
        )
