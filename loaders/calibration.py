"""Small loaders with no cursor. Quantizers peek at a loader, then read it several times."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from h5store.batching.backend import Batch
from h5store.batching.collate import Collator
from h5store.core.runs import Partition
from h5store.core.samples import Fields, Samples, Tokens
from h5store.core.schema import Schema, layout_of
from h5store.errors import UsageError
from h5store.hashing import Indices, key
from h5store.inspection import tracing
from h5store.loaders.dataset import HDF5Dataset, Mixture
from h5store.loaders.evaluation import OnceLoader, OnceSampler
from h5store.loading.mixture import slots_by_source
from h5store.loading.spec import Batched
from h5store.opening import open_store
from h5store.order.shuffle import shuffled
from h5store.packing.fit import rules_of
from h5store.source import Source
from h5store.views.view import View

DEFAULT_SEQ_LEN = 2048  # where the source has no row length of its own
_BLOCK = 256

Options = dict[str, Any]  # a loader's keywords


class Choice(NamedTuple):
    """Which rows to calibrate on."""

    num_samples: int
    seed: int | None  # None takes the first ones
    seq_len: int | None
    full_rows: bool


class _InMemory(Source):
    """Token sequences that were never stored."""

    def __init__(self, tokens: Tokens, schema: Schema) -> None:
        self._samples = Samples((tokens,), {}, [], {})
        self.path, self.fingerprint = "<calibration rows>", xxh3_64_hexdigest(tokens.ids.data)
        self.schema, self.layout, self.width = schema, layout_of(schema), None
        self.shards, self.tokens = Partition.of([len(tokens.lengths)]), len(tokens.ids)

    def read(self, indices: Indices, fields: Fields) -> Samples:
        return copy.deepcopy(self._samples.take(indices))


class CalibrationLoader(OnceLoader):
    """Gives every rank all of its rows, on every pass."""

    def __init__(
        self,
        dataset: Batched | list[Batch],
        texts: Callable[[], list[str | None]],
        batch_size: int,
        order: Indices | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, OnceSampler(dataset, batch_size, None, 0, 1, order), **options)
        self._texts = texts

    @cached_property
    def texts(self) -> list[str | None]:
        """The chosen texts, or None for each that is not known."""
        return self._texts()


def of_rows(
    rows: Tokens, texts: list[str | None], schema: Schema, options: Options
) -> CalibrationLoader:
    return CalibrationLoader(HDF5Dataset(_InMemory(rows, schema)), texts.copy, **options)


def empty(options: Options) -> CalibrationLoader:
    return CalibrationLoader([], list, **options)


def of_dataset(dataset: HDF5Dataset, choice: Choice, options: Options) -> CalibrationLoader:
    chosen = _choose(dataset, choice, _is_whole_concat(dataset))
    options = {"trim_padding": _has_tokens(chosen)} | options
    return CalibrationLoader(chosen, partial(_texts, chosen), **options)


def of_mixture(mixture: Mixture, choice: Choice, options: Options) -> CalibrationLoader:
    """Each source gives its share of the rows, and none gives a row twice."""
    for name, source in mixture.sources.items():
        if not isinstance(source, HDF5Dataset):
            raise UsageError(f"To calibrate on a Mixture, source {name!r} must be an HDF5Dataset.")
    slots = slots_by_source(mixture, choice.num_samples, equal_lengths=choice.full_rows)
    all_concat = all(_is_whole_concat(mixture.sources[name]) for name in slots)
    parts = {}
    for name, own_slots in slots.items():
        part = _choose(
            mixture.sources[name], choice._replace(num_samples=len(own_slots)), all_concat
        )
        if len(part) < len(own_slots):
            warnings.warn(
                f"The share of {name!r} is {len(own_slots):,} rows, and it has only {len(part):,}.",
                stacklevel=3,
            )
        if len(part):
            parts[name] = part
    if not parts:
        return empty(options)
    chosen = Mixture(parts)
    order = np.argsort(np.concatenate([slots[name][: len(part)] for name, part in parts.items()]))
    options = {"trim_padding": all(map(_has_tokens, parts.values()))} | options
    texts = partial(_mixed_texts, list(parts.values()), order)
    return CalibrationLoader(chosen, texts, order=order, **options)


def _choose(dataset: HDF5Dataset, choice: Choice, may_recut: bool) -> HDF5Dataset:
    """Return the chosen samples, each with at most `seq_len` tokens."""
    if dataset.pipeline.view.store.layout.paired:
        raise UsageError(
            f"{dataset.store.path} holds preference pairs, and a quantizer takes one input_ids. "
            "Give calibration_loader the files, and name one side's column as text_column."
        )
    width = None  # to cut the samples to
    if dataset.pipeline.schema.unit == "documents":
        dataset, width = _from_documents(dataset, choice)
    elif choice.seq_len is not None:
        dataset, width = _from_rows(dataset, choice.seq_len, choice.full_rows, may_recut)
    chosen = dataset.select(list(islice(_candidates(dataset, choice, width), choice.num_samples)))
    if width is None:
        return chosen
    pipeline = chosen.pipeline
    if not pipeline.schema.images:
        return chosen.with_transform(partial(_cut, width=width, collator=pipeline.batcher.collator))
    if pipeline.schema.unit == "rows" or (chosen.lengths > width).any():
        raise UsageError(f"Rows with images cannot be cut to seq_len={width}. Leave it out.")
    return chosen


def _from_documents(dataset: HDF5Dataset, choice: Choice) -> tuple[HDF5Dataset, int | None]:
    """Return the documents joined into full rows, or the width to cut each of them to."""
    schema = dataset.pipeline.schema
    if schema.images and choice.full_rows:
        raise UsageError("Documents with images cannot be cut into full rows. Leave full_rows out.")
    if choice.seq_len is None and (schema.images or not _has_tokens(dataset)):
        return dataset, None
    seq_len = choice.seq_len or DEFAULT_SEQ_LEN
    if choice.full_rows and dataset.pipeline.view.store.layout.packable and len(dataset):
        if not rules_of(schema).splittable:
            raise UsageError(
                f"full_rows would cut the prompts and replies of {dataset.store.path} into "
                "fragments. Leave it out, or give calibration_loader the files."
            )
        return dataset.pack(seq_len, "concat"), None
    return dataset, seq_len


def _from_rows(
    dataset: HDF5Dataset, seq_len: int, full_rows: bool, may_recut: bool
) -> tuple[HDF5Dataset, int | None]:
    """Return the dataset in rows of that length, or the width to cut its rows to."""
    store = dataset.pipeline.view.store
    if may_recut:
        return dataset.with_view(View(open_store(store, seq_len=seq_len))), None
    if not store.width:
        return dataset, seq_len
    width = store.width[0]
    if seq_len < width:
        return dataset, seq_len
    if seq_len > width and (full_rows or store.schema.packing == "concat"):
        raise UsageError(
            f"seq_len is {seq_len}, and these rows have {width} tokens. For a view of a concat "
            f"store, start from HDF5Dataset(path, seq_len={seq_len})."
        )
    return dataset, None


def _is_whole_concat(dataset: HDF5Dataset) -> bool:
    """Say whether its tokens can be cut into rows of another length."""
    view = dataset.pipeline.view
    is_whole = (
        not view.parents and len(view.store.leaves) == 1 and view.store.leaves[0].width is not None
    )
    return is_whole and view.store.schema.packing == "concat"


def _has_tokens(dataset: HDF5Dataset) -> bool:
    return bool(dataset.pipeline.view.store.layout.sequences)


def _candidates(dataset: HDF5Dataset, choice: Choice, width: int | None) -> Iterator[int]:
    view = dataset.pipeline.view
    for start in range(0, len(dataset), _BLOCK):
        indices: Indices = np.arange(start, min(start + _BLOCK, len(dataset)))
        if choice.seed is not None:
            indices = shuffled(indices, len(dataset), key("calibration", choice.seed))
        if choice.full_rows:
            first = view.store.read(view.rows(indices), Fields()).sequences[:1]
            if not first:
                raise UsageError(f"full_rows counts tokens, and {view.store.path} has none.")
            indices = indices[first[0].lengths >= (width or (view.store.width or [0])[0])]
        yield from indices.tolist()


def _cut(sample: Batch, width: int, collator: Collator) -> Batch:
    cut = dict(sample)
    for name, values in sample.items():
        follows_tokens = collator.kinds.get(name, "token") == "token"
        if follows_tokens and isinstance(values, torch.Tensor) and values.ndim:
            cut[name] = values[:width]
    return cut


def _texts(dataset: HDF5Dataset) -> list[str | None]:
    view = dataset.pipeline.view
    rows = view.rows(np.arange(len(dataset))).tolist()
    return [tracing.text(view.store, row) for row in rows]


def _mixed_texts(parts: list[HDF5Dataset], order: Indices) -> list[str | None]:
    texts = [text for part in parts for text in _texts(part)]
    return [texts[index] for index in order]
