"""Choose the documents of a view by their columns and lengths."""

from functools import partial
from typing import Any

import numpy as np
import xxhash

from h5store.core.conditions import Condition
from h5store.core.runs import Partition
from h5store.core.samples import Column, Fields
from h5store.core.schema import ColumnInfo
from h5store.errors import StateError, UsageError
from h5store.hashing import Indices
from h5store.source import Source, documents_of
from h5store.views.view import View


class Matching:
    """The `Selection` that an expression made."""

    ascending = True

    def __init__(self, expression: str, indices: Indices) -> None:
        self.size = len(indices)
        hashed = xxhash.xxh3_64_hexdigest(indices.astype("<i8", copy=False).data)
        self.recipe: list[Any] = ["where", expression, hashed]
        self._indices = indices.astype(np.min_scalar_type(indices.max(initial=0)))

    def __call__(self, indices: Indices) -> Indices:
        return self._indices[indices].astype(np.int64)


def where(view: View, expression: str) -> View:
    """Return the view of the documents that match. There must be some."""
    indices = matching(view, expression)
    if not len(indices):
        raise UsageError(
            f"None of the {view.size:,} documents of {view.store.path} matches {expression!r:.200}."
            " A comparison with a null matches nothing; `name is None` finds the nulls."
        )
    return view.picked(Matching(expression, indices))


def where_again(view: View, expression: str, hashed: str) -> View:
    """Make a view again from a recipe. Columns are no part of a fingerprint, so they may differ."""
    try:
        pick = Matching(expression, matching(view, expression))
    except UsageError as error:
        raise StateError(f"The run's filter cannot be applied again. {error}") from None
    if pick.recipe[2] != hashed:
        raise StateError(
            f"The run filtered by {expression!r:.200}, which chooses other documents of "
            f"{view.store.path} than it did then. Give the store with the columns that the run saw."
        )
    return view.picked(pick)


def matching(view: View, expression: str) -> Indices:
    """Return the ascending indices in a view of the documents that match."""
    store, condition = documents_of(view.store, "`where`"), Condition(expression)
    refuse_added(store, condition)
    for name in condition.names:
        store.column_info(name)
    if condition.uses_tokens and not store.layout.sequences:
        raise condition.error(f"{store.path} has no tokens. Put a field of that name in backticks")
    chosen, leaves = [np.zeros(0, np.int64)], store.leaves
    by_leaf = Partition.of(map(len, leaves))
    for first, documents in view.steps():
        matches = np.empty(len(documents), bool)
        for leaf, slots, numbers in by_leaf.split(documents):
            read_column = partial(_read_column, store, leaves[leaf], numbers)
            matches[slots] = condition.evaluate(read_column, partial(leaves[leaf].lengths, numbers))
        chosen.append(np.flatnonzero(matches) + first)
    return np.concatenate(chosen)


def refuse_added(store: Source, condition: Condition) -> None:
    """A state could not repeat a filter by a column that no store keeps."""
    added = [name for part in store.walk() for name in part.added if name in condition.names]
    if added:
        raise UsageError(
            f"A filter cannot name {added[0]!r}, which with_columns added. To choose by it, "
            "pass the indices that you want to select(), as np.flatnonzero gives them."
        )


def _read_column(
    joined: Source, store: Source, documents: Indices, name: str
) -> tuple[ColumnInfo, Column]:
    """Each store of a join is compared in its own type: 0.7 in 32 bits is less than in 64."""
    info = store.columns.get(name)
    if info is None or info.only_nulls:
        info = joined.column_info(name)
    fields = Fields(tokens=False, columns={name: info}, encoded=True)
    return info, store.read(documents, fields).columns[name]
