"""Which columns reach a dataset's batches: check `columns=`, and the values of `with_columns`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from h5store.core.samples import Column, as_numpy, check_exact, unify_columns
from h5store.core.schema import ColumnInfo
from h5store.errors import DataError, UsageError
from h5store.hashing import Indices
from h5store.source import Source
from h5store.views.columns import AddedColumn, with_columns
from h5store.views.view import View

Columns = Mapping[str, ColumnInfo]

_SEQUENCE_KEYS = (
    "input_ids",
    "attention_mask",
    "labels",
    "position_ids",
    "shift_labels",
    "loss_mask",
)
_BATCH_KEYS = {
    *(prefix + name for prefix in ("", "chosen_", "rejected_") for name in _SEQUENCE_KEYS),
    *("token_type_ids", "mm_token_type_ids", "index", "source_index", "use_cache", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw"),
}


def chosen_columns(store: Source, names: Sequence[str] | None) -> Columns:
    """Check the `columns=` of a dataset. A store of the user's own fields gives all by default."""
    own_fields = not store.layout.sequences
    if names is None:
        return store.columns if own_fields else {}
    names = _checked_names(names)
    rows = [leaf for leaf in store.leaves if leaf.width is not None]
    if names and rows and not own_fields:
        raise UsageError(
            f"{rows[0].path} holds rows, which keep no columns. Prepare it with --keep-columns "
            "and without --seq-len, and call pack() on the dataset."
        )
    for name in names if not own_fields else ():
        _check_name(name)
    return {name: store.column_info(name) for name in names}


def unified(each: Sequence[Columns]) -> Columns:
    """Return the columns of several datasets, with types that hold the values of all."""
    for other in each[1:]:
        if other.keys() != each[0].keys():
            raise UsageError(
                f"One dataset has the columns {sorted(each[0])}, and another has "
                f"{sorted(other)}. All samples of a batch need the same."
            )
    try:
        infos = unify_columns(info for columns in each for info in columns.values())
    except DataError as error:
        raise UsageError(str(error)) from None
    return {info.name: info for info in infos}


def batch_types(columns: Columns) -> Columns:
    """Widen integers, but not bytes (often pixels) nor uint64, which int64 cannot hold."""
    types = {}
    for name, info in columns.items():
        dtype = "float64" if info.only_nulls else info.dtype
        if dtype and np.dtype(dtype).kind in "iu" and dtype not in ("uint8", "uint64"):
            dtype = "int64"
        types[name] = info.model_copy(update={"dtype": dtype})
    return types


def with_added(view: View, given: Mapping[str, Any]) -> tuple[View, Columns]:
    """Return a view of documents whose store has the user's columns too, and their types."""
    if view.store.width is not None:
        raise UsageError(
            "with_columns takes one value for each document, so call it on unpacked documents, "
            "before pack()."
        )
    every = np.arange(view.size)
    documents, first, inverse = np.unique(view.rows(every), return_index=True, return_inverse=True)
    lengths, added = view.lengths(every), {}
    for name, values in given.items():
        _check_name(name)
        try:
            column = _column(name, values, lengths)
            info = column.info(name, per_token=True)
        except (ValueError, TypeError, DataError) as error:
            raise UsageError(f"with_columns({name}=...): {str(error).rstrip('.')}.") from None
        _check_keys(info, view.store)
        distinct = column.take(first)
        if len(documents) < view.size and not _equal(distinct.take(inverse), column):
            raise UsageError(
                f"with_columns({name}=...): this view repeats a document, with two different "
                "values. Add the column first, and select afterwards."
            )
        added[name] = AddedColumn(info, documents, distinct)
    return view.on(with_columns(view.store, added)), {name: added[name].info for name in added}


def _check_name(name: str) -> None:
    if name in _BATCH_KEYS:
        raise UsageError(
            f"A batch has a key {name!r} of its own, so no column may have that name. Give the "
            "values another name, in the data or through with_columns."
        )


def _checked_names(given: object) -> list[str]:
    if isinstance(given, str):
        raise UsageError(f"columns is a list of names, such as [{given!r}].")
    names = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"columns is a list of names, not {given!r:.60}.")
    return list(map(str, names))


def _check_keys(info: ColumnInfo, store: Source) -> None:
    """Refuse a name that a batch would take for part of another key."""
    name, stem = info.name, info.name.removesuffix("_length")
    if stem != name and stem in store.columns and store.columns[stem].kind == "ragged":
        raise UsageError(f"A batch holds the lengths of {stem!r} as {name!r}. Choose another name.")
    like_a_target = info.kind == "token" and name.startswith(("target_", "labels"))
    if like_a_target and store.layout.has_target_sequence:
        raise UsageError(
            f"with_columns({name}=...): values for tokens cover the source and the target, "
            "and a batch has the target's as target_NAME. Choose a name that starts with "
            "neither 'target_' nor 'labels'."
        )


def _column(name: str, values: Any, lengths: Indices) -> Column:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"give a list or an array with one entry a document, not {values!r:.60}")
    if len(values) != len(lengths):
        raise ValueError(f"there are {len(values):,} values for {len(lengths):,} documents")
    if np.ma.is_masked(values):
        raise TypeError("give None or NaN for a null, not a masked array")
    if str(getattr(values, "dtype", "object")) != "object":
        whole = as_numpy(values)
        per_token = whole.ndim > 1 and (lengths == whole.shape[1]).all()
        if whole.dtype.kind in "biuf" and not per_token:
            return Column(whole, np.ones(len(whole), bool))
        values = whole
    valid = np.array([value is not None for value in values], bool)
    known = [value for value in values if value is not None]
    if all(isinstance(value, str) for value in known):
        texts = [str(value) if value is not None else "" for value in values]
        return Column(np.array(texts, object), valid)
    arrays = [as_numpy(value) for value in known]
    for array in arrays:
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{array.tolist()!r:.60} is no number of 64 bits or fewer. Give numbers, bools or "
                "arrays of them, or else only strings"
            )
    counts = np.array([len(array) if array.ndim else -1 for array in arrays])
    if (counts == lengths[valid]).all():
        joined = np.concatenate(arrays)
        check_exact(name, arrays, joined)
        return Column(joined, valid, lengths * valid)
    if len({array.shape for array in arrays}) > 1:
        wrong = int(np.argmax(counts != lengths[valid]))
        index = np.flatnonzero(valid)[wrong]
        raise ValueError(
            f"document {index} has {lengths[index]:,} tokens and {max(counts[wrong], 1):,} values. "
            "Give each document one value for every token, or all of them the same shape"
        )
    stacked = np.stack(arrays)
    check_exact(name, arrays, stacked)
    filled = np.zeros((len(valid), *stacked.shape[1:]), stacked.dtype)
    filled[valid] = stacked
    return Column(filled, valid)


def _equal(one: Column, other: Column) -> bool:
    same_values = np.array_equal(one.values, other.values, equal_nan=one.values.dtype.kind == "f")
    return same_values and np.array_equal(one.valid, other.valid)
