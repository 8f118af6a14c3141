"""One optimizer step's micro-batches, and the count of targets that its loss is divided by."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5store.batching.backend import Backend, Item
from h5store.batching.batcher import arrays_of, make_filler
from h5store.batching.pipeline import Pipeline
from h5store.batching.request import Padding
from h5store.core.schema import IGNORE
from h5store.errors import UsageError
from h5store.loading.assign import Limit
from h5store.loading.reader import BatchReader
from h5store.loading.spec import DatasetSpec
from h5store.order.sharding import BatchShape
from h5store.validation import integer

_NO_LIMIT = 1 << 30  # more than any device takes at once


@dataclass(frozen=True, eq=False, repr=False)
class Update(Sequence[Any]):
    """This rank's micro-batches of one global batch. Each goes to the device when it is taken.

    Targets are the tokens that the loss is taken over, or for classes and pairs the samples.
    `local_targets` counts those of this rank.
    """

    local_targets: int
    _total: int | None
    _world_size: int
    _batches: list[Item]
    _moved: Callable[[Item], Item]

    @property
    def targets(self) -> int:
        """The targets on all ranks."""
        if self._total is None:
            raise UsageError(
                f"No process group joins the loader's {self._world_size} ranks, so their targets "
                "cannot be summed here. Add up update.local_targets over the ranks yourself."
            )
        return self._total

    @property
    def targets_per_rank(self) -> float:
        """What to divide a summed loss by where gradients are averaged over ranks. Never 0."""
        return max(self.targets, 1) / self._world_size

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int | slice) -> Item:
        if isinstance(index, slice):
            return list(map(self._moved, self._batches[index]))
        return self._moved(self._batches[index])

    def __repr__(self) -> str:
        return f"<Update of {len(self)} micro-batches, with {self.local_targets:,} targets here>"


def checked_limit(
    spec: DatasetSpec | None, tokens: int | None, samples: int | None, padding: Padding
) -> Limit:
    """Check the arguments of `updates` against every sample that may come."""
    if tokens is not None and samples is not None:
        raise UsageError("Give micro_batch_tokens or micro_batch_size, not both.")
    if tokens is None and samples is None:
        raise UsageError("Give micro_batch_tokens or micro_batch_size: what fits on one device.")
    pipelines = spec.pipelines if spec and spec.has_lengths else None
    if tokens is None:
        return Limit(min(integer("micro_batch_size", samples, 1), _NO_LIMIT), 0, padding, pipelines)
    tokens = min(integer("micro_batch_tokens", tokens, 1), _NO_LIMIT)
    if not spec or not pipelines:
        raise UsageError(
            "micro_batch_tokens needs the samples' lengths, which only h5store's datasets of "
            "tokens know. Give micro_batch_size."
        )
    for name in spec.sources.active:
        _check_lengths(pipelines[name], tokens, padding)
    return Limit(0, tokens, padding, pipelines)


def _check_lengths(pipeline: Pipeline, most: int, padding: Padding) -> None:
    store = pipeline.view.store
    longest = store.longest
    if longest and pipeline.widths(np.array([longest]), padding).sum() <= most:
        return
    for first, rows in pipeline.view.steps():
        tokens = pipeline.widths(pipeline.extents(rows)[:, 0], padding).sum(axis=1)
        if tokens.max() <= most:
            continue
        slot = int(tokens.argmax())
        origins = store.origin(int(rows[slot]))
        origin = " (from {}, line {})".format(*origins[0]) if origins else ""
        advice = "leave long documents out with where()" if store.width is None else "pack shorter"
        raise UsageError(
            f"Sample {first + slot:,} of {store.path}{origin} takes {tokens[slot]:,} tokens of a "
            f"batch, and micro_batch_tokens is {most:,}. Raise that, or {advice}."
        )


def by_step(
    micro_batches: Iterable[tuple[Item, BatchShape]], reader: BatchReader
) -> Iterator[tuple[list[Item], int]]:
    """Yield the micro-batches of each step, and their targets."""
    batches, targets, pipeline = [], 0, reader.spec.lead if reader.spec else None
    for batch, shape in micro_batches:
        if shape.filler:
            batch = _as_filler(batch, reader.backend)
        else:
            targets += _count_targets(batch, shape.size, pipeline, reader.backend)
        batches.append(batch)
        if not shape.to_come:
            yield batches, targets
            batches, targets = [], 0


def _count_targets(batch: Item, size: int, pipeline: Pipeline | None, backend: Backend) -> int:
    """Count in the finished batch, since transforms and collate functions may change labels."""
    arrays = arrays_of(batch, backend)
    names = ["chosen_shift_labels", "chosen_labels", "shift_labels", "labels"]
    if pipeline and pipeline.style.name == "llava" and "loss_mask" in arrays:
        return int(arrays["loss_mask"].sum())
    name = next((name for name in names if name in arrays), None)
    if name is None or not _holds_classes(arrays[name]):
        return size
    labels = backend.numpy(arrays[name])
    targets = labels != IGNORE
    layout = pipeline.view.store.layout if pipeline else None
    has_verdicts = layout.labelled if layout else {"label", "completion_mask"} <= arrays.keys()
    if name.startswith("chosen_") or has_verdicts:
        return int(targets.reshape(len(targets), -1).any(axis=1).sum())
    may_shift = name == "labels" and "input_ids" in arrays
    if pipeline and layout and layout.sequences:
        may_shift &= layout.next_token and pipeline.style.name == "hf"
    if may_shift and labels.shape == tuple(arrays["input_ids"].shape):
        # A row whose labels mostly repeat its ids is for a causal model, which skips the first.
        repeats = (backend.numpy(arrays["input_ids"]) == labels).sum(axis=-1)
        targets[..., 0] &= 2 * repeats <= targets.sum(axis=-1)
    return int(targets.sum())


def _as_filler(batch: Item, backend: Backend) -> Item:
    """Take all targets from a finished batch. A pair gets equal sides, whose gradients cancel."""
    arrays = arrays_of(batch, backend)
    harmless = "labels" not in arrays or _holds_classes(arrays["labels"])
    if not (harmless and make_filler(arrays, ...)):
        raise UsageError(
            "A rank has too few samples for this update, and the batches have no whole-number "
            "`labels` to mark filler by. Pass drop_last=True, or raise the micro-batches' limit."
        )
    for name in [name for name in arrays if name.startswith("chosen_")]:
        arrays[name.replace("chosen_", "rejected_", 1)] = arrays[name]
    batch.update(arrays)
    return batch


def _holds_classes(labels: Any) -> bool:
    """No value leaves a float out of a loss."""
    if isinstance(labels, np.ndarray):
        return not np.issubdtype(labels.dtype, np.floating)
    return not labels.is_floating_point()
