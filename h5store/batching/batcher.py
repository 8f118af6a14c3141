"""From samples to the arrays that a model takes. They are padded here, and nowhere before."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from h5store import kernel
from h5store.batching.backend import Backend, Batch, Item
from h5store.batching.collate import Collator, KeyKind, isolation_keys, round_up
from h5store.batching.request import BatchRequest, Padding
from h5store.batching.styles import Style, masked
from h5store.core.runs import Array, Runs, firsts_of, pad_runs
from h5store.core.samples import LABEL, PAD_ID, SECOND, TARGET, Samples, Tokens
from h5store.core.schema import IGNORE, Arrays, ColumnInfo, Layout, Schema
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.kernel.arguments import RowForm, Rows
from h5store.views.columns import each_value

_ANY_WIDTH = (1 << 31) - 1
_FILLER = {"labels": IGNORE, "loss_mask": 0, "completion_mask": 0, "index": -1}


@dataclass(frozen=True, eq=False)
class Batcher:
    """A pure function of samples and a request. It works in numpy until the very end."""

    schema: Schema
    layout: Layout
    width: tuple[int, ...] | None  # of rows. Documents are padded to the longest.
    style: Style
    backend: Backend
    columns: Mapping[str, ColumnInfo]
    with_index: bool = False

    def __call__(self, samples: Samples, request: BatchRequest) -> Batch:
        widths = None if self.style.varlen else self.widths(samples, request.padding)
        array, batch = self.backend.array, {}
        for number in range(len(samples.sequences)):
            arrays, rows = self.sequence(samples, number, widths, request)
            for name, values in arrays.items():
                batch[name] = array(values)
        per_sample = self._per_sample(samples, request) if self._has_more or request.filler else {}
        for name, values in per_sample.items():
            if self.kinds.get(name) == "ragged":
                batch |= self.collator.ragged(name, values, request.padding, self.backend)
            else:
                batch[name] = values
        if self.style.isolated:
            batch |= isolation_keys(rows, self.style, self.backend)
        return batch

    def dicts(
        self, samples: Samples, request: BatchRequest, widths: Sequence[int] | None = None
    ) -> list[Batch]:
        """Return each sample by itself, for the user's code. Only rows are padded, to `widths`."""
        if self.unpadded:
            widths = None
        elif widths is None:
            widths = self.widths(samples, request.padding)
        by_key: Batch = {}
        for number, tokens in enumerate(samples.sequences):
            for name, values in self.sequence(samples, number, widths, request)[0].items():
                if widths is None:
                    lengths = np.minimum(tokens.lengths, self._room(number))
                    flat, edges = self.backend.array(values[0]), [0, *lengths.cumsum().tolist()]
                    by_key[name] = [flat[start:stop] for start, stop in pairwise(edges)]
                else:
                    by_key[name] = self.backend.array(values)
        by_key |= self._per_sample(samples, request)
        return [dict(zip(by_key, row, strict=True)) for row in zip(*by_key.values(), strict=True)]

    def widths(self, samples: Samples, padding: Padding) -> Sequence[int]:
        """Return the width of each sequence. The sides of a pair share one, to be stacked."""
        if self.width is not None and not padding.trim:
            return self.width
        longest = [max([1, *tokens.lengths.tolist()]) for tokens in samples.sequences]
        if self.layout.paired:
            longest = [max(longest)] * len(longest)
        widths = [round_up(length, padding.multiple) for length in longest]
        return widths if self.width is None else list(map(min, widths, self.width))

    def sequence(
        self, samples: Samples, number: int, widths: Sequence[int] | None, request: BatchRequest
    ) -> tuple[Arrays, Rows]:
        """Return one sequence's keys, as [samples, width] or with no `widths` as [1, tokens]."""
        style, (prefix, targets) = self.style, self.layout.sequences[number]
        tokens, labels = (
            samples.sequences[number],
            samples.labels[number] if samples.labels else None,
        )
        if style.name == "mlm" and self.schema.tokenizer:
            tokens, labels = masked(tokens, self.schema.tokenizer, style.mlm_probability, request)
        padded = widths is not None
        left = padded and targets != "all" and self.collator.pads_left(request.padding)
        width = self._room(number) if widths is None else widths[number]
        form = RowForm(
            width, self.schema.pad_id, padded, left, style.name == "shifted", style.isolated
        )
        if padded and self.collator.pad_id is None and (tokens.lengths < width).any():
            self.collator.filling("input_ids")  # which raises
        rows = kernel.loops.build_batch(tokens, form)
        if labels is not None:
            rows = _with_labels(rows, tokens, labels, form)
        if padded and PAD_ID in samples.marks:
            for row in np.flatnonzero(tokens.lengths < width).tolist():
                rows.ids[row, tokens.lengths[row] :] = samples.marks[PAD_ID][row]
        if targets == "masked":
            arrays = self._next_token_keys(rows, tokens.lengths, form, prefix)
        elif targets == "all":
            arrays = {"labels": _laid_out(tokens.ids, tokens.lengths, form, IGNORE, np.int64)}
        else:
            arrays = self._input_keys(rows, tokens, form)
        if not (self._token_columns or request.filler):
            return arrays, rows
        columns = {}
        for name in self._token_columns:
            values, _, counts = samples.columns[prefix + name]
            assert counts is not None
            columns[prefix + name] = _laid_out(values, counts, form, 0)
        if request.filler:
            real = int(np.minimum(tokens.lengths, width)[: -request.filler].sum())
            filler = np.s_[-request.filler :] if padded else np.s_[:, real:]
            make_filler(arrays, filler)
            for values in columns.values():
                values[filler] = 0  # or a loss on them would count a sample twice
        return arrays | columns, rows

    @cached_property
    def unpadded(self) -> bool:
        """Whether a sample by itself has no padding."""
        return self.width is None or self.style.varlen

    @cached_property
    def kinds(self) -> dict[str, KeyKind]:
        """What becomes of the columns, by their keys in a batch."""
        kinds: dict[str, KeyKind] = {}
        of_kind: dict[str, KeyKind] = {"number": "stacked", "ragged": "ragged", "string": "listed"}
        if self.width is not None and self.layout.packable:  # a row holds several documents
            of_kind = {"number": "token", "ragged": "listed", "string": "listed"}
        for name, info in self.columns.items():
            kind = of_kind.get(info.kind, "token")
            prefixes = self.layout.prefixes if kind == "token" else [""]
            kinds |= {prefix + name: kind for prefix in prefixes}
        return kinds

    @cached_property
    def collator(self) -> Collator:
        """What makes the same batches of `dicts`."""
        tokenizer, layout = self.schema.tokenizer, self.layout
        pad_id = self.schema.pad_id if tokenizer or self.width is not None else None
        # `generate` works out its own positions, and each encoder counts in its own way.
        for_encoder = layout.has_target_sequence or (tokenizer and tokenizer.mask_id is not None)
        counts = not (layout.open_ended or for_encoder)
        return Collator(self.style, layout, pad_id, self.width is None, self.kinds, counts)

    @cached_property
    def _has_more(self) -> bool:
        return bool(self.columns or self.with_index or self.layout.labelled)

    @cached_property
    def _token_columns(self) -> list[str]:
        prefix = next(iter(self.layout.prefixes), "")
        return [name for name in self.columns if self.kinds.get(prefix + name) == "token"]

    def _room(self, number: int) -> int:
        return _ANY_WIDTH if self.width is None else self.width[number]

    def _next_token_keys(self, rows: Rows, lengths: Indices, form: RowForm, prefix: str) -> Arrays:
        ids, labels, mask, positions = rows[:4]
        if form.left and self.style.name == "hf":  # else a model would predict from the padding
            short = np.flatnonzero((lengths > 0) & (lengths < form.width))
            labels[short, form.width - lengths[short]] = IGNORE
        arrays: Batch = {"input_ids": ids}
        if form.shifted:
            arrays |= {"shift_labels": labels, "loss_mask": mask, "position_ids": positions}
        elif form.isolated:
            arrays |= {"position_ids": positions, "labels": labels}
        else:
            arrays |= {"attention_mask": mask, "labels": labels}
            if form.left and self.collator.counts_positions:
                arrays["position_ids"] = positions
        if self.layout.labelled:
            arrays["completion_mask"] = (labels != IGNORE).astype(np.int64)
        return {prefix + name: values for name, values in arrays.items()} if prefix else arrays

    def _input_keys(self, rows: Rows, tokens: Tokens, form: RowForm) -> Arrays:
        arrays: Batch = {"input_ids": rows.ids, "attention_mask": rows.mask}
        if form.left and self.collator.counts_positions:
            arrays["position_ids"] = rows.positions
        if any(field.name == "token_type_ids" for field in self.schema.fields):
            second = (tokens.flags & SECOND) != 0
            arrays["token_type_ids"] = _laid_out(second, tokens.lengths, form, 0, np.int64)
        return arrays

    def _per_sample(self, samples: Samples, request: BatchRequest) -> Batch:
        """Return the keys with one value a sample, as the backend's arrays or as lists."""
        arrays: Arrays = {}
        if self.layout.labelled and self.layout.next_token:
            arrays["label"] = samples.marks[LABEL] > 0
        elif self.layout.labelled:
            arrays["labels"] = samples.marks[LABEL].astype(np.int64)
        own_fields = self.width == ()  # which are the sample itself, and no more of it
        if own_fields:
            arrays = {name: column.values for name, column in samples.columns.items()}
        if self.with_index:
            arrays["index"] = np.array(request.rows, np.int64)
        if request.filler:
            marked = make_filler(arrays, np.s_[-request.filler :])
            if not marked and all(targets == "none" for _, targets in self.layout.sequences):
                raise UsageError(
                    "These rows have no labels to mark filler by. Pass with_index=True."
                )
        keys = {name: self.backend.array(values) for name, values in arrays.items()}
        for name, kind in self.kinds.items():
            if kind == "stacked" and not own_fields:
                keys[name] = self.backend.array(samples.columns[name].values)
            elif kind in ("ragged", "listed"):
                keys[name] = _converted(each_value(samples.columns[name]), self.backend)
        return keys


def make_filler(arrays: Batch, rows: Any) -> bool:
    """Take the targets and the index from some rows. Return whether there was any to take."""
    marked = False
    for name, array in arrays.items():
        for ending, value in _FILLER.items():
            named = name == ending or name.endswith(f"_{ending}")
            if named and (value >= 0 or _is_signed(array)):
                arrays[name] = copy.deepcopy(array)  # a user's labels may be the very ids
                arrays[name][rows], marked = value, True
    return marked


def mark_filler_again(item: Item, rows: slice | None, backend: Backend) -> None:
    """The user's code may have given new labels to a sample, or to some `rows` of a batch."""
    arrays = arrays_of(item, backend)
    if rows:
        arrays = {name: one for name, one in arrays.items() if one.shape[:1] == (rows.stop,)}
    if make_filler(arrays, rows or ...):
        item.update(arrays)


def arrays_of(item: Item, backend: Backend) -> Batch:
    named = item.items() if isinstance(item, Mapping) else ()
    return {name: one for name, one in named if isinstance(name, str) and backend.is_array(one)}


def _is_signed(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind not in "ub"
    return bool(array.is_signed()) if hasattr(array, "is_signed") else True


def _with_labels(rows: Rows, tokens: Tokens, labels: Array, form: RowForm) -> Rows:
    """Put in labels that are not the tokens' own ids. Shifted ones are shifted already."""
    labels = _laid_out(labels, tokens.lengths, form, IGNORE, np.int64)
    if not form.shifted:
        np.putmask(labels, rows.labels == IGNORE, IGNORE)
        return rows._replace(labels=labels)
    mask = _laid_out(tokens.flags & TARGET, tokens.lengths, form, 0, np.int64)
    np.putmask(labels, mask == 0, IGNORE)
    return rows._replace(labels=labels, mask=mask)


def _laid_out(
    values: Array, lengths: Indices, form: RowForm, padding: int, dtype: DTypeLike | None = None
) -> Array:
    """Give values for tokens the shape of their tokens, in a new array."""
    if lengths.max(initial=0) > form.width:
        kept = Runs(firsts_of(lengths), np.minimum(lengths, form.width))
        values, lengths = kept.take(values), kept.lengths
    if form.padded:
        return pad_runs(values, lengths, form.width, padding, form.left, dtype)
    return values.astype(dtype or values.dtype)[None]


def _converted(values: Any, backend: Backend) -> Any:
    if isinstance(values, np.ndarray):
        return backend.array(values)
    return [_converted(value, backend) for value in values] if isinstance(values, list) else values
