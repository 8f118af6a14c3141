"""Choose the documents of a view by their columns and lengths."""

from functools import partial

import numpy as np

from h5store.core.conditions import Condition
from h5store.core.runs import Mask
from h5store.core.samples import Column, Fields
from h5store.core.schema import ColumnInfo
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.source import Source, documents_of
from h5store.views.scan import Chosen, Question, key_of, scan
from h5store.views.view import View


def where(view: View, expression: str) -> View:
    """Return the view of the documents that match. There must be some."""
    chosen = filtered(view, expression)
    if not chosen.size:
        raise UsageError(
            f"None of the {view.size:,} documents of {view.store.path} matches {expression!r:.200}."
            " A comparison with a null matches nothing; `name is None` finds the nulls."
        )
    return view.picked(chosen)


def matching(view: View, expression: str) -> Indices:
    """Return the ascending indices in a view of the documents that match."""
    chosen = filtered(view, expression)
    return chosen(np.arange(chosen.size))


def filtered(view: View, expression: str) -> Chosen:
    store, condition = documents_of(view.store, "`where`"), Condition(expression)
    refuse_added(store, condition)
    for name in condition.names:
        store.column_info(name)
    if condition.uses_tokens and not store.layout.sequences:
        raise condition.error(f"{store.path} has no tokens. Put a field of that name in backticks")

    def ask(leaf: Source, documents: Indices) -> Mask:
        read_column = partial(_read_column, store, leaf, documents)
        matches = condition.evaluate(read_column, partial(leaf.lengths, documents))
        return np.broadcast_to(matches, len(documents))

    step: list[object] = ["where", expression]
    question = Question(step, ask, bool, reads_tokens=False)
    return Chosen(step, [step, key_of(view)], view.size, partial(scan, view, question))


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
