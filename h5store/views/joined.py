"""Several sources end to end, as one."""

# Attributes that other sources set are worked out here when first read.
# mypy: disable-error-code="override"

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from h5store.core.runs import Partition, Runs, groups
from h5store.core.samples import Fields, Samples, Tokens, Values, unify_columns
from h5store.core.schema import ColumnInfo, Schema, layout_of
from h5store.errors import DataError, UsageError
from h5store.hashing import Indices, digest
from h5store.packing.fit import DETAIL
from h5store.source import Recipe, RowReader, Source, TokenSource
from h5store.validation import checked_index


class Joined(TokenSource):
    """It names tokens by number if its children are documents. A column that one lacks is null.

    All else is worked out at its first use, so that adding sources one by one stays quick.
    """

    def __init__(self, children: Sequence[Source]) -> None:
        first = children[0]
        for other in children[1:]:
            if other.signature == first.signature:
                continue
            differences = record_differences(first.schema, other.schema)
            if differences:
                raise UsageError(
                    f"{first.path} and {other.path} cannot be read as one: "
                    f"{'; '.join(differences)}."
                )
        self.children = list(children)
        self._documents = cast(list[TokenSource], self.children)
        self.parts = Partition.of(map(len, children))
        self.layout, self.width = first.layout, first.width

    def __len__(self) -> int:
        return self.parts.total

    def __getitem__(self, index: int) -> Values:
        if self.width is None:
            return super().__getitem__(index)
        source, row = self.locate(index)
        return source[row]

    @cached_property
    def path(self) -> str:
        return ", ".join(dict.fromkeys(child.path for child in self.children))

    @cached_property
    def fingerprint(self) -> str:
        return digest("join", [child.fingerprint for child in self.children])

    @property
    def recipe(self) -> Recipe:
        return ["join", *(child.recipe for child in self.children)]

    @cached_property
    def schema(self) -> Schema:
        """Documents that were packed apart stay apart, whichever source comes first."""
        schemas = (child.schema for child in self.children)
        return max(schemas, key=lambda schema: schema.packing == "best-fit")

    @cached_property
    def shards(self) -> Partition:
        return Partition.join(child.shards for child in self.children)

    @cached_property
    def token_shards(self) -> Partition:
        return Partition.join(child.token_shards for child in self._documents)

    @cached_property
    def tokens(self) -> int:
        counts = [child.tokens for child in self.children]
        return sum(counts) if self.width is None or all(counts) else 0

    @cached_property
    def ascending(self) -> bool:
        return all(child.ascending for child in self.children)

    @cached_property
    def columns(self) -> Mapping[str, ColumnInfo]:
        """A column whose types disagree is an error only for someone who asks for it."""
        columns = {}
        for name in dict.fromkeys(name for child in self.children for name in child.columns):
            with contextlib.suppress(DataError):
                columns[name] = self._unified(name)
        return columns

    @cached_property
    def row_reader(self) -> RowReader | None:
        readers = [child.row_reader for child in self.children if child.row_reader]
        return readers[0].followed_by(readers[1:]) if len(readers) == len(self.children) else None

    def column_info(self, name: str) -> ColumnInfo:
        if name not in self.columns and any(name in child.columns for child in self.children):
            try:
                self._unified(name)
            except DataError as error:
                raise UsageError(f"{self.path}: {error}") from None
        return super().column_info(name)

    def with_children(self, children: Sequence[Source]) -> "Joined":
        return Joined(children)

    def locate(self, index: int) -> tuple[Source, int]:
        part, offset = self.parts.locate(checked_index(index, len(self)))
        return self.children[part].locate(offset)

    def stored(self, indices: Indices) -> Iterator[tuple[Source, Indices]]:
        for part, _, offsets in self.parts.split(indices):
            yield from self.children[part].stored(offsets)

    def origin(self, index: int) -> list[tuple[str, int]]:
        source, offset = self.locate(index)
        return source.origin(offset)

    def kept_columns(self, index: int) -> list[Values]:
        if self.width is None:
            return super().kept_columns(index)
        source, row = self.locate(index)
        return source.kept_columns(row)

    def read(self, indices: Indices, fields: Fields) -> Samples:
        if self.row_reader:
            return self.row_reader.read(indices, fields)
        split = list(self.parts.split(indices)) or [(0, indices, indices)]
        read = [self.children[part].read(offsets, fields) for part, _, offsets in split]
        if len(read) == 1:
            return read[0]
        return Samples.join(read).take(np.concatenate([slots for _, slots, _ in split]).argsort())

    def lengths(self, indices: Indices) -> Indices:
        lengths = np.empty(len(indices), np.int64)
        for part, slots, offsets in self.parts.split(indices):
            lengths[slots] = self.children[part].lengths(offsets)
        return lengths

    def extents(self, indices: Indices) -> Indices:
        extents = np.empty((len(indices), 2, len(self.layout.sequences)), np.int64)
        for part, slots, offsets in self.parts.split(indices):
            extents[slots] = self.children[part].extents(offsets)
        return extents

    def spans(self, indices: Indices) -> Runs:
        starts, lengths = np.empty((2, len(indices), len(self.layout.sequences)), np.int64)
        for part, slots, offsets in self.parts.split(indices):
            spans = self._documents[part].spans(offsets)
            starts[slots], lengths[slots] = spans.starts + self._tokens.edges[part], spans.lengths
        return Runs(starts, lengths)

    def samples_at(self, tokens: Indices) -> Indices:
        documents = np.empty(len(tokens), np.int64)
        for part, slots, offsets in self._tokens.split(tokens):
            documents[slots] = self._documents[part].samples_at(offsets) + self.parts.edges[part]
        return documents

    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        pieces = self._tokens.cut(runs)
        split = groups(pieces.parts) or [(0, pieces.slots)]
        read = [
            self._documents[part].read_runs(Runs(pieces.offsets[at], pieces.lengths[at]), downloads)
            for part, at in split
        ]
        ids, flags, _ = Tokens.join(read).take(np.concatenate([at for _, at in split]).argsort())
        return Tokens(ids, flags, runs.lengths)

    @cached_property
    def _tokens(self) -> Partition:
        return Partition.of(child.tokens for child in self.children)

    def _unified(self, name: str) -> ColumnInfo:
        [info] = unify_columns(c.columns[name] for c in self.children if name in c.columns)
        return info


def record_differences(first: Schema, second: Schema) -> list[str]:
    """Say why two stores could not be read as one."""
    differences = first.differences(second)
    # Each store of a join is truncated by its own rules, so those may differ.
    meanings = [(s.fields, s.details | {DETAIL: None}) for s in (first, second)]
    if first.images != second.images:
        differences.append(f"their images are {first.images} and {second.images} (use a Mixture)")
    elif not differences and meanings[0] != meanings[1]:
        advice = ""
        if first.unit == "documents" and layout_of(first).packable and not first.tokenizer:
            advice = " (Megatron's files of two types need tokenizer= or --tokenizer)"
        differences.append(f"their fields have other types or meanings{advice}")
    return differences
