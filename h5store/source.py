"""The contract of everything that has numbered samples, on disk or made of other sources."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from h5store.core.runs import Partition, Runs, pad_runs
from h5store.core.samples import FLAG_OF, LABEL, Fields, Samples, Tokens, Values
from h5store.core.schema import ColumnInfo, Json, Layout, Schema
from h5store.display.sample import ShownSample
from h5store.errors import StoreError, UsageError
from h5store.format.manifest import REPAIR, InputFile, Manifest
from h5store.hashing import Indices, digest
from h5store.storage.cache import Cache
from h5store.storage.folder import Folder, Location
from h5store.urls import is_url
from h5store.validation import checked_index, suggest

# JSON from which a view is made again: a store's fingerprint, or a step and then its inputs.
Recipe = str | list[Any]


class Store(ABC):
    """Finished, read-only samples. `h5store.open` and `prepare` return one.

    `len(store)` counts its samples, `store[i]` is a dict of numpy values, and `fingerprint` stays
    the same when the store is moved or rebuilt.
    """

    path: str
    fingerprint: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Values: ...

    @abstractmethod
    def origin(self, index: int) -> list[tuple[str, int]]:
        """Return the file and line of each document in a sample, or [] where that is not known."""

    @abstractmethod
    def images(self, index: int) -> list[bytes] | list[str]:
        """Return a sample's encoded images, or their paths under the image folder."""

    @abstractmethod
    def show(self, index: int) -> ShownSample:
        """Return a sample as text with its targets marked, to print or to see in a notebook."""

    @abstractmethod
    def rejected(self) -> Iterator[Json]:
        """Yield the file, line, reason and message of each record that was left out."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, by the store's own tokenizer."""

    @abstractmethod
    def info(self) -> Json:
        """Return what the store holds and how it was made, as plain data."""

    @abstractmethod
    def verify(self) -> None:
        """Read everything, and raise a StoreError that names each damaged file."""


Stores = Location | Store | Sequence[Location | Store]  # what `open` takes


class Origins(NamedTuple):
    """The documents of some samples, in order, and the lines that they came from."""

    samples: Indices
    lines: Indices  # from 1, in all of the store's inputs end to end


class Blank(NamedTuple):
    """The documents of one store that `without` blanked."""

    samples: Indices  # ascending
    places: Indices  # of each document among those of its sample
    calls: dict[str, str | None]  # by the digest of each call: its expression, if it had one


class RowReader(Protocol):
    """Reads the rows of several stores as fast as those of one."""

    def read(self, rows: Indices, fields: Fields) -> Samples: ...

    def followed_by(self, others: "Sequence[Self]") -> Self: ...


class Source(Store):
    """A store as the package sees it. Only the names of `Store` are public.

    A source sets the attributes below and implements `read`. The rest follows from those, or is
    asked of its `children`. Indices are in range, may come in any order, and may repeat.
    """

    schema: Schema
    layout: Layout
    width: tuple[int, ...] | None  # of each sequence in a row. Documents have none.
    shards: Partition  # its samples by shard, for shuffle windows and prefetching
    tokens: int = 0  # in all of its samples, or 0 where that is not known
    columns: Mapping[str, ColumnInfo] = {}
    children: Sequence["Source"] = ()
    ascending = True  # False where its samples go back and forth between the shards
    splits_documents = False  # some document lies in several of its samples
    added: tuple[str, ...] = ()  # the columns that this source, and not a store, has
    compared: Sequence["Source"] = ()  # other stores on disk that its recipe names
    blank: Blank | None = None  # what this source blanks of its child
    # Set where the source is one of h5store's own stores:
    manifest: Manifest | None = None
    folder: Folder | None = None
    cache: Cache | None = None
    row_reader: RowReader | None = None

    @abstractmethod
    def read(self, indices: Indices, fields: Fields) -> Samples:
        """Return checked samples, in arrays that the caller may change."""

    def lengths(self, indices: Indices) -> Indices:
        """Return the tokens in each sample, over all its sequences."""
        lengths = np.zeros(len(indices), np.int64)
        return sum((tokens.lengths for tokens in self.read(indices, Fields()).sequences), lengths)

    def extents(self, indices: Indices) -> Indices:
        """Return [samples, 2, sequences] without reading tokens, so a stored row counts as full.

        That is each sequence's tokens, and the sum of the squared lengths of its pieces.
        """
        lengths = np.tile(np.array(self.width or (), np.int64), (len(indices), 1))
        return np.stack([lengths, lengths**2], axis=1)

    def origins(self, first: int, stop: int) -> Origins:
        """For a store on disk: return what is known of the origins of some samples of one shard."""
        return Origins(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def locate(self, index: int) -> tuple["Source", int]:
        """Return the part of a join that holds a sample, and the sample's number there."""
        return self, index

    def stored(self, indices: Indices) -> Iterator[tuple["Source", Indices]]:
        """Yield the stores on disk behind some samples, each with those that it gives."""
        yield self, indices

    def with_children(self, children: Sequence["Source"]) -> "Source":
        """Return this source over others, whose samples lie just as its children's do."""
        return self

    @property
    def recipe(self) -> Recipe:
        return self.fingerprint

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        """The files that its samples came from, where that is known."""
        return tuple(file for child in self.children for file in child.inputs)

    @cached_property
    def signature(self) -> str:
        """Equal for sources that can surely be joined."""
        return self.schema.model_dump_json(include=set(Schema.model_fields))

    @cached_property
    def shard_keys(self) -> list[str]:
        """For a store on disk: a name for all that each shard holds, and how that is read."""
        kind = digest(self.signature, [column.model_dump() for column in self.columns.values()])
        return [f"{kind}-{name}" for name in self.shard_hashes()]

    def shard_hashes(self) -> Iterable[str]:
        """For a store on disk: yield for each shard what differs whenever its bytes do."""
        assert self.manifest
        return self.manifest.hashes()

    @cached_property
    def lines(self) -> Partition:
        """The lines of its `inputs`, by file."""
        return Partition.of(file.lines for file in self.inputs)

    @property
    def leaves(self) -> list["Source"]:
        """The stores as they lie on disk, before any was joined, packed or blanked."""
        return [leaf for child in self.children for leaf in child.leaves] or [self]

    @property
    def longest(self) -> tuple[int, ...] | None:
        """A length that none of each sequence exceeds, if its stores have recorded one."""
        recorded = [leaf.manifest and leaf.manifest.summary.get("lengths") for leaf in self.leaves]
        if self.width is not None or not all(recorded):
            return self.width
        most = max(int(length) for histogram in recorded for length in histogram or ())
        return (most,) * len(self.layout.sequences)

    @property
    def uncached_remote(self) -> bool:
        """Whether some of its reads are each a request to a server."""
        return any(is_url(leaf.path) and not leaf.cache for leaf in self.leaves)

    def walk(self) -> Iterator["Source"]:
        """Yield this source, and all that it is made of."""
        yield self
        for child in self.children:
            yield from child.walk()

    def with_leaves(self, change: Callable[["Source"], "Source"]) -> "Source":
        """Return this source over changed stores. One that is blanked counts as a store."""
        if self.blank or not self.children:
            return change(self)
        children = [child.with_leaves(change) for child in self.children]
        same = all(new is old for new, old in zip(children, self.children, strict=True))
        return self if same else self.with_children(children)

    def column_info(self, name: str) -> ColumnInfo:
        """Return the type of a column, or raise an error that lists the columns."""
        if name not in self.columns:
            raise UsageError(
                f"{self.path} has no column {name!r}{suggest(name, self.columns)}. Its columns "
                f"are: {', '.join(self.columns) or 'none'}."
            )
        return self.columns[name]

    def tokenizer_files(self) -> dict[str, bytes]:
        """For a store on disk: return the files of its tokenizer, by their names in a store."""
        return {}

    def kept_columns(self, index: int) -> list[Values]:
        """Return the kept columns of each document in a sample, with None for a null."""
        return [self._values(index)] if self.width is None else []

    def __len__(self) -> int:
        return self.shards.total

    def __getitem__(self, index: int) -> Values:
        index = checked_index(index, len(self))
        if not self.layout.sequences:
            return self._values(index)
        return self._token_fields(index) | (self._values(index) if self.width is None else {})

    def __repr__(self) -> str:
        size = f"{len(self):,} {self.schema.unit}"
        return f"<h5store {self.path}: {size}, fingerprint {self.fingerprint}>"

    def origin(self, index: int) -> list[tuple[str, int]]:
        index = checked_index(index, len(self))
        places = map(self.lines.locate, (self.origins(index, index + 1).lines - 1).tolist())
        return [(self.inputs[file].path, line + 1) for file, line in places]

    def images(self, index: int) -> list[bytes] | list[str]:
        indices = np.array([checked_index(index, len(self))])
        if not self.schema.images:
            return []
        [images] = self.read(indices, Fields(tokens=False, images=True)).images
        if self.schema.images == "paths":
            return [path.decode(errors="surrogateescape") for path in images]
        return list(images)

    def show(self, index: int) -> ShownSample:
        return ShownSample(self, index)

    def rejected(self) -> Iterator[Json]:
        for child in self.children:
            yield from child.rejected()

    def decode(self, ids: Sequence[int]) -> str:
        if not self.children:
            raise UsageError(f"{self.path} has no tokenizer, so its ids cannot be decoded.")
        return self.children[0].decode(ids)

    def info(self) -> Json:
        info: Json = {"path": self.path, "fingerprint": self.fingerprint}
        info |= {"rows": len(self), "shards": len(self.shards)}
        info |= self.schema.model_dump(mode="json", include=set(Schema.model_fields))
        if self.width is not None:
            return info
        columns = [column.model_dump(mode="json") for column in self.columns.values()]
        return info | {"documents": len(self), "tokens": self.tokens, "columns": columns}

    def verify(self) -> None:
        check_all(child.verify for child in self.children)

    def _values(self, index: int) -> Values:
        columns = self.read(np.array([index]), Fields(tokens=False, columns=self.columns)).columns
        return {
            name: (values[0] if counts is None else values) if valid[0] else None
            for name, (values, valid, counts) in columns.items()
        }

    def _token_fields(self, index: int) -> Values:
        """Return a sample as a row store's record would hold it. A document has no padding."""
        samples = self.read(np.array([index]), Fields(marks=(LABEL,) * self.layout.labelled))
        fields = dict(samples.marks)
        for number, prefix in enumerate(self.layout.prefixes):
            ids, flags, lengths = samples.sequences[number]
            width = len(ids) if self.width is None else self.width[number]
            fields[f"{prefix}input_ids"] = pad_runs(ids, lengths, width, self.schema.pad_id)
            fields[f"{prefix}length"] = lengths
            for name, flag in FLAG_OF.items():
                fields[prefix + name] = pad_runs((flags & flag) != 0, lengths, width, 0)
        return {
            field.name: fields[field.name][0].astype(field.stored[1])
            for field in self.schema.fields
            if field.name in fields
        }


class TokenSource(Source):
    """A source in which one number names any token, so that it can be packed and blanked.

    The tokens of documents and of `concat` rows lie end to end, over all shards, and the sequences
    of a sample follow each other. Other rows each have room for their whole width.
    """

    token_shards: Partition

    @abstractmethod
    def spans(self, indices: Indices) -> Runs:
        """Return where the samples' sequences lie, as [samples, sequences]."""

    @abstractmethod
    def samples_at(self, tokens: Indices) -> Indices:
        """Return the sample that holds each token."""

    @abstractmethod
    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        """Return checked runs of tokens, which may cross samples and shards.

        The first token of each document's sequence has the flag START.
        """

    def keeps(self, mark: str) -> bool:
        """Say whether a store on disk has a mark."""
        return False

    def lengths(self, indices: Indices) -> Indices:
        if self.width is not None:
            return super().lengths(indices)
        lengths: Indices = self.spans(indices).lengths.sum(axis=1)
        return lengths

    def extents(self, indices: Indices) -> Indices:
        if self.width is not None:
            return super().extents(indices)
        lengths = self.spans(indices).lengths
        return np.stack([lengths, lengths**2], axis=1)


class Wrapper(Source):
    """A source that makes its samples of one other's. It starts out with all of its attributes."""

    def __init__(self, child: Source) -> None:
        self.child, self.children = child, (child,)
        self.path, self.fingerprint, self.schema = child.path, child.fingerprint, child.schema
        self.layout, self.width, self.columns = child.layout, child.width, child.columns
        self.shards, self.tokens, self.ascending = child.shards, child.tokens, child.ascending

    def with_children(self, children: Sequence[Source]) -> Self:
        changed = copy.copy(self)
        [changed.child] = changed.children = tuple(children)
        return changed

    def stored(self, indices: Indices) -> Iterator[tuple[Source, Indices]]:
        return self.child.stored(indices)

    def origin(self, index: int) -> list[tuple[str, int]]:
        return self.child.origin(index)

    def info(self) -> Json:
        return self.child.info()

    def verify(self) -> None:
        self.child.verify()


class TokenWrapper(Wrapper, TokenSource):
    child: TokenSource

    def __init__(self, child: TokenSource) -> None:
        super().__init__(child)
        self.token_shards = child.token_shards

    def spans(self, indices: Indices) -> Runs:
        return self.child.spans(indices)

    def lengths(self, indices: Indices) -> Indices:
        return self.child.lengths(indices)

    def samples_at(self, tokens: Indices) -> Indices:
        return self.child.samples_at(tokens)

    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        return self.child.read_runs(runs, downloads)


def documents_of(source: Source, feature: str) -> TokenSource:
    """Return a source of documents as what it is, or say that a feature needs one."""
    if source.width is not None:
        raise UsageError(
            f"{feature} needs documents, and {source.path} gives rows. Use it before `pack`, "
            "on a store that was prepared without --seq-len."
        )
    return cast(TokenSource, source)


def check_all(checks: Iterable[Callable[[], object]], repair: str = REPAIR) -> None:
    """Run every check, and raise one error with a line for each failure."""
    problems = []
    for check in checks:
        try:
            check()
        except StoreError as error:
            problems.append(str(error).removesuffix(repair).strip())
    if problems:
        raise StoreError("\n".join([*problems, repair]))
