"""Check records that hold token ids already."""

import contextlib
import struct
from itertools import pairwise
from typing import Any

import numpy as np

from h5store.core.runs import Mask
from h5store.core.samples import TARGET, Tokens
from h5store.core.schema import IGNORE
from h5store.errors import RecordError
from h5store.hashing import Indices
from h5store.preprocess.records.cells import Values

# A token is a target if all of these that a record has say so.
MASK_ROLES = ("label", "loss_mask", "completion_mask", "assistant_masks", "mask")
_MASKS = frozenset({*MASK_ROLES, "attention_mask"})


def tokenized(values: Values, vocab_size: int) -> Tokens:
    """Return a record's tokens as one sequence, less their padding."""
    ids = _integers(values, "ids")
    if _MASKS.isdisjoint(values):
        return _in_vocabulary(ids, vocab_size, TARGET)
    real = _real(values, len(ids))
    mask = np.ones(len(ids), bool)
    for role in MASK_ROLES[1:]:
        if role in values:
            mask &= _integers(values, role, len(ids)) > 0
    if "label" in values:
        labels = _integers(values, "label", len(ids))
        mask &= labels != IGNORE
        wrong = np.flatnonzero(mask & real & (labels != ids))
        if len(wrong):
            raise RecordError(
                f"label {wrong[0]} is neither its token's id nor -100; labels must not be shifted",
                "labels differ from ids",
            )
    tokens = _in_vocabulary(ids[real], vocab_size)
    tokens.flags[mask[real]] = TARGET
    return tokens


def _in_vocabulary(ids: Indices, vocab_size: int, flags: int = 0) -> Tokens:
    outside = ids.view(np.uint64) >= vocab_size  # as which a negative id is huge
    if np.count_nonzero(outside):
        message = f"the id {ids[outside][0]} is outside the tokenizer's {vocab_size:,} ids"
        raise RecordError(message, "id out of range")
    return Tokens.of(ids, [len(ids)], flags)


def packed_documents(values: Values, vocab_size: int) -> list[tuple[Tokens, Indices | None]]:
    """Return a record's documents: one, or several if it was packed and says where they part.

    With each come its tokens' places among the record's ids, or None if it holds them all.
    """
    tokens, width = tokenized(values, vocab_size), len(values["ids"])
    starts = _later_starts(values, len(tokens.ids)) if len(values) > 1 else []
    if not starts and len(tokens.ids) == width:
        return [(tokens, None)]
    places = np.flatnonzero(_real(values, width))
    documents: list[tuple[Tokens, Indices | None]] = []
    for start, stop in pairwise([0, *starts, len(places)]):
        document = Tokens(
            tokens.ids[start:stop], tokens.flags[start:stop], np.array([stop - start])
        )
        documents.append((document, places[start:stop]))
    return documents


def _later_starts(values: Values, count: int) -> list[int]:
    """Return where the second and later documents start among the `count` real tokens."""
    told: dict[str, list[int]] = {}
    for role in ("attention_mask", "document_ids", "position_ids"):
        if role not in values:
            continue
        width = len(_integers(values, "ids"))
        if role == "attention_mask" and values[role].max(initial=0) <= 1:  # nearly always
            continue
        try:
            numbers = _integers(values, role, width)[_real(values, width)]
        except RecordError:
            if role == "document_ids":  # they name its sources, and are not one for each token
                continue
            raise
        steps = numbers[1:] - numbers[:-1]
        starts = np.flatnonzero(steps <= 0 if role == "position_ids" else steps) + 1
        if len(starts):  # a plain mask, or positions that only count up, say nothing
            told[role] = starts.tolist()
    if "seq_lengths" in values:
        ends = np.cumsum(_integers(values, "seq_lengths"))
        told["seq_lengths"] = _inner_ends(ends, count, values, "seq_lengths")
    if "cu_seqlens" in values:
        ends = _integers(values, "cu_seqlens")
        told["cu_seqlens"] = _inner_ends(ends, count, values, "cu_seqlens")
    if len({tuple(starts) for starts in told.values()}) > 1:
        message = f"its {' and '.join(told)} part the documents at different places"
        raise RecordError(message, "bad boundaries")
    return next(iter(told.values()), [])


def _inner_ends(ends: Indices, count: int, values: Values, role: str) -> list[int]:
    if not len(ends):
        return []
    if ends[-1] != count:  # then they must count the padding too
        real = _real(values, len(_integers(values, "ids")))
        if ends[-1] != len(real) or ends.min() < 0 or ends.max() > len(real):
            message = f"its {role} cover {ends[-1]} tokens, and it has {count}"
            raise RecordError(message, "bad boundaries")
        ends = np.concatenate([[0], np.cumsum(real)])[ends]
    if (np.diff(ends, prepend=0) < 0).any():
        raise RecordError(f"its {role} give a document a negative length", "bad boundaries")
    return [end for end in np.unique(ends).tolist() if 0 < end < count]


def _real(values: Values, width: int) -> Mask:
    if "attention_mask" not in values:
        return np.ones(width, bool)
    return _integers(values, "attention_mask", width) > 0


def _integers(values: Values, role: str, length: int | None = None) -> Indices:
    """Return a role's list as an array, and keep that for the next call."""
    value = values[role]
    if type(value) is list and length in (None, len(value)):
        with contextlib.suppress(struct.error):  # numpy takes several times as long over a list
            values[role] = listed = np.frombuffer(struct.pack(f"{len(value)}q", *value), np.int64)
            return listed
    array: Any = None
    try:
        if isinstance(value, str):  # a CSV cell
            value = [int(cell) for cell in value.strip("[] ").replace(",", " ").split()]
        array = np.asarray(value)
        if array.dtype.kind == "f" and length is not None and np.isin(array, (0, 1)).all():
            array = array.astype(bool)
    except (ValueError, TypeError):
        pass
    if array is not None and array.ndim == 0 and role == "seq_lengths":
        array = array.reshape(1)
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise RecordError(f"the {role} must be a list of integers, not {value!r:.60}", "not ids")
    if length is not None and len(array) != length:
        raise RecordError(f"{length} ids, but {len(array)} values in the {role}", "not ids")
    integers: Indices = array.astype(np.int64, copy=False)
    values[role] = integers
    return integers
