"""Between samples and Model Zoo's features, which are shifted labels and a mask of the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from h5store.core.runs import Array, Mask, Runs, pad_runs
from h5store.core.samples import PAD_ID, START, TARGET, Fields, Samples, Tokens, Values
from h5store.core.schema import (
    IGNORE,
    MODEL_ZOO,
    PREFERENCE,
    TEXT,
    Arrays,
    Layout,
    Schema,
    layout_of,
)
from h5store.errors import StoreError
from h5store.hashing import Indices
from h5store.interop.modelzoo.features import CAUSAL, LLAVA, SPANS
from h5store.source import Source, Wrapper

SLOTS = "token_modality_idx"  # the feature that is 1 where an image goes


class Kind(NamedTuple):
    holds: str  # for `h5store info`
    layout: Layout


_NEXT_TOKEN = replace(TEXT, styles=PREFERENCE.styles)
KINDS = {  # by `kind` in a schema's details
    "causal": Kind("next-token samples", _NEXT_TOKEN),
    "corpus": Kind("corpus", _NEXT_TOKEN),  # plain tokens, in rows that overlap by one
    "dpo": Kind("preference pairs", PREFERENCE),
    "mlm": Kind("masked samples", replace(TEXT, packable=False, styles=("hf",))),
    "unknown": Kind("features of unknown meaning", MODEL_ZOO),
}


class ShiftedRows(NamedTuple):
    """One token sequence of some rows. Each array is [rows, width], but `lengths`."""

    ids: Array
    labels: Array  # the token after each input
    mask: Mask  # which labels are trained on
    lengths: Indices  # real inputs
    starts: Mask | None = None  # where documents start
    slots: Mask | None = None  # where images go

    def unshifted(self) -> "ShiftedRows":
        """Put each label at its own token. A row's last target, which Model Zoo keeps in the
        labels alone, becomes a token, so the rows are one wider."""
        ids, labels, mask, starts = (
            np.zeros((len(self.ids), self.ids.shape[1] + 1), dtype)
            for dtype in (self.ids.dtype, self.labels.dtype, bool, bool)
        )
        ids[:, :-1], labels[:, 1:], mask[:, 1:] = self.ids, self.labels, self.mask
        if self.starts is not None:
            starts[:, :-1] = self.starts
        ends_in_target = mask[np.arange(len(ids)), self.lengths]
        last = np.flatnonzero(ends_in_target), self.lengths[ends_in_target]
        ids[last] = labels[last]
        return ShiftedRows(ids, labels, mask, self.lengths + ends_in_target, starts)


class ModelZooRows(Wrapper):
    """Finds the tokens in the features of Model Zoo's rows, which its child gives as columns."""

    def __init__(self, child: Source, layout: Layout) -> None:
        super().__init__(child)
        self.layout, self.width = layout, (child.schema.details["seq_len"],) * len(layout.sequences)
        stored = {field.name: field.dtype for field in child.schema.fields}  # perhaps narrower
        self._features = {
            name: child.columns[name].model_copy(update={"dtype": stored[name]})
            for name in child.schema.details["features"]
        }
        self.splits_documents = kind_of(child.schema) == "corpus"

    def __getitem__(self, index: int) -> Values:
        return self.child[index]

    def read(self, indices: Indices, fields: Fields) -> Samples:
        if not fields.tokens:
            return self.child.read(indices, fields)
        stored = self.child.read(indices, fields._replace(tokens=False, columns=self._features))
        arrays = {name: column.values for name, column in stored.columns.items()}
        sequences, labels = [], []
        for prefix in self.layout.prefixes:
            masked = kind_of(self.schema) == "mlm"
            rows = _masked(arrays) if masked else _shifted(arrays, self.schema, prefix)
            stored.marks[PAD_ID] = rows.ids[:, -1]
            if rows.slots is not None and fields.image_token is not None:
                rows = rows._replace(ids=np.where(rows.slots, fields.image_token, rows.ids))
            tokens, own_labels = _flat(rows if masked or fields.shifted else rows.unshifted())
            sequences.append(tokens)
            labels.append(own_labels)
        if not fields.shifted and all(map(_are_own_ids, sequences, labels)):
            labels = []  # as they mostly are
        return Samples(tuple(sequences), stored.marks, stored.images, {}, tuple(labels))


def understood(stored: Source) -> Source:
    """Return a store of Model Zoo's features as one of tokens, if their meaning is known."""
    kind = stored.schema.details.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        raise StoreError(f"There are no Model Zoo shards of the kind {kind!r:.40}.")
    return stored if kind == "unknown" else ModelZooRows(stored, KINDS[kind].layout)


def is_model_zoo(schema: Schema) -> bool:
    return schema.layout == MODEL_ZOO.name


def kind_of(schema: Schema) -> str:
    """Return a word for what a store's rows are."""
    return str(schema.details.get("kind", schema.layout))


def next_token_prefixes(source: Source) -> tuple[str, ...]:
    """Return the prefix of each token sequence that has next-token targets."""
    predicts = source.layout.next_token and kind_of(source.schema) != "mlm"
    return source.layout.prefixes if predicts else ()


def mask_name(features: Sequence[str], prefix: str) -> str:
    """Return the feature that holds the loss mask."""
    return "loss_mask" if "loss_mask" in features else f"{prefix}attention_mask"


def feature_fields(source: Source) -> Fields:
    """Return what to read of rows for `features`."""
    return Fields(False, columns=source.columns) if is_model_zoo(source.schema) else Fields()


def features(samples: Samples, schema: Schema, prefix: str, llava: bool, vsl: bool) -> Arrays:
    """Return what Model Zoo stacks for a GPT or a LLaVA model, by name and in its order."""
    if is_model_zoo(schema):
        stored = {name: column.values for name, column in samples.columns.items()}
        ids, labels, mask, lengths, starts, slots = _shifted(stored, schema, prefix)
    else:
        ids, labels, mask, lengths, starts, slots = _from_tokens(samples, schema, prefix)
    columns = np.arange(ids.shape[1])
    padding = columns >= lengths[:, None]
    names: tuple[str, ...] = LLAVA if llava else CAUSAL
    arrays = [ids, mask, labels]
    if llava:
        arrays += [padding, np.zeros_like(ids) if slots is None else slots]
    if vsl:
        starts = padding | (columns == 0) | (False if starts is None else starts)
        if not is_model_zoo(schema):  # no document is asked to predict the next one
            mask[:, :-1] &= ~starts[:, 1:]
        firsts = np.flatnonzero(starts)
        sizes = np.diff(firsts, append=starts.size)
        positions = np.arange(starts.size) - np.repeat(firsts, sizes)
        spans = np.repeat(sizes, sizes) - 1 - positions
        names += SPANS
        arrays += [spans.reshape(ids.shape), positions.reshape(ids.shape)]
    named = zip(names, arrays, strict=True)
    return {prefix + name: values.astype(np.int32) for name, values in named}


def _from_tokens(samples: Samples, schema: Schema, prefix: str) -> ShiftedRows:
    ids, flags, lengths = samples.sequences[layout_of(schema).prefixes.index(prefix)]
    [width] = schema.dtype[f"{prefix}input_ids"].shape
    ids = pad_runs(ids, lengths, width + 1, schema.pad_id)
    flags = pad_runs(flags, lengths, width + 1, 0)
    slots = ids[:, :-1] == schema.details["image_token_id"] if schema.images else None
    mask, starts = (flags[:, 1:] & TARGET) != 0, (flags[:, :-1] & START) != 0
    return ShiftedRows(ids[:, :-1], ids[:, 1:], mask, lengths, starts, slots)


def _shifted(stored: Mapping[str, Array], schema: Schema, prefix: str) -> ShiftedRows:
    details, names = schema.details, schema.details["features"]
    ids = stored["text_input_ids" if "text_input_ids" in names else f"{prefix}input_ids"]
    if kind_of(schema) == "corpus":
        ids, labels = ids[:, :-1], ids[:, 1:]
        return ShiftedRows(ids, labels, np.ones(ids.shape, bool), np.full(len(ids), ids.shape[1]))
    values = stored[mask_name(names, prefix)]
    mask = values == 0 if details["mask"] == "inverted" else values != 0
    starts = None
    if "position_ids" in names:
        starts = stored["position_ids"] == 0
        real = ~starts | (stored["attention_span"] != 0)
        if details["mask"] == "all real":
            mask = real
        lengths = _ends(real | mask)
        starts &= np.arange(ids.shape[1]) < lengths[:, None]
    elif "key_padding_mask" in names:
        lengths = _ends((stored["key_padding_mask"] == 0) | mask)
    else:
        # Nothing stored says where the padding starts. It is looked for only after the last
        # target, where a wrong guess cannot change the loss.
        lengths = np.full(len(ids), ids.shape[1])
        short = np.flatnonzero(~mask[:, -1])
        if len(short):
            pad = ids[short, -1:] if details["pad_id"] is None else details["pad_id"]
            lengths[short] = _ends((ids[short] != pad) | mask[short])
    slots = stored[SLOTS] == 1 if SLOTS in names else None
    return ShiftedRows(ids, stored[f"{prefix}labels"], mask, lengths, starts, slots)


def _masked(stored: Mapping[str, Array]) -> ShiftedRows:
    """Return samples that were masked beforehand. Their labels are not shifted."""
    ids, attention, labels = stored["input_ids"], stored["attention_mask"], stored["labels"]
    if "masked_lm_positions" in stored:
        rows, columns = np.nonzero(stored["masked_lm_mask"])
        gathered, labels = labels, np.full(ids.shape, IGNORE)
        labels[rows, stored["masked_lm_positions"][rows, columns]] = gathered[rows, columns]
    # The first token is real, whether the mask is inverted or not.
    return ShiftedRows(ids, labels, labels >= 0, (attention == attention[:, :1]).sum(axis=1))


def _flat(rows: ShiftedRows) -> tuple[Tokens, Array]:
    """Return the rows' tokens and their labels, without the padding."""
    flags = rows.mask * np.uint8(TARGET)
    if rows.starts is not None:
        flags |= rows.starts * np.uint8(START)
    arrays = rows.ids, flags, rows.labels
    if rows.lengths.min(initial=flags.shape[1]) == flags.shape[1]:
        ids, flags, labels = (values.ravel() for values in arrays)
    else:
        real = Runs(np.arange(len(flags)) * flags.shape[1], rows.lengths)
        ids, flags, labels = real.take_each(*(values.ravel() for values in arrays))
    if ids.dtype == np.int32 and ids.min(initial=0) >= 0:
        ids = ids.view(np.uint32)  # which the kernel takes
    return Tokens(ids, flags, rows.lengths), labels


def _are_own_ids(tokens: Tokens, labels: Array) -> bool:
    return not ((tokens.ids != labels) & (tokens.flags & TARGET).view(bool)).any()


def _ends(real: Mask) -> Indices:
    """Return for each row the column after its last real token."""
    ends: Indices = real.shape[1] - real[:, ::-1].argmax(axis=1)
    return np.where(real.any(axis=1), ends, 1)
