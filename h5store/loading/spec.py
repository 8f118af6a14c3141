"""What a dataset or a mixture is, as plain data, and its route from indices to batches."""

import copy
import threading
import warnings
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from h5store.batching.backend import Backend, Item
from h5store.batching.pipeline import Pipeline
from h5store.batching.request import DEFAULT_PADDING, BatchRequest, Padding
from h5store.core.runs import Partition
from h5store.core.samples import LABEL, TARGET, Samples
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.order.state import Snapshot
from h5store.order.stream import Schedule, Stream
from h5store.order.timeline import Timeline
from h5store.validation import checked_index, integer
from h5store.views.joined import record_differences
from h5store.views.view import View

# `mixture[i]` is position i of the unshuffled stream. A sampler does its own counting, and names
# a source's sample directly by an index from here on.
DIRECT = 1 << 62
_last_read = threading.local()  # `spec` is the last dataset whose batches need more than stacking


class LastStep(Protocol):
    """What `for_model` does to a finished batch."""

    @property
    def unwanted_keys(self) -> frozenset[str]: ...

    def __call__(self, batch: Item, isolated: bool, /) -> Item: ...


class MapDataset(Protocol):
    """Any library's dataset with numbered samples."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


class RunStage(NamedTuple):
    batch_size: int
    weights: dict[str, float]  # shares of the samples, by the mixture's sources
    steps: range
    positions: range


@dataclass(frozen=True)
class RunPlan:
    """What a run's file adds to its mixture. The mixture's sources are parts of the file's."""

    stages: list[RunStage]
    timeline: Timeline
    sources: list[str]  # as the file names them
    parts: dict[str, tuple[str, float]]  # each one's source, and its share of the documents
    continued: "Callable[[Batched, Snapshot], Batched]"  # takes over the shares of a saved run
    shuffle: bool
    seed: int
    shuffle_window: int | None

    def order(self, *given: int | None) -> tuple[bool, int, int | None]:
        """Return the file's order. A loader's arguments may repeat it, or leave it unsaid."""
        own = self.shuffle, self.seed, self.shuffle_window
        if any(one and one != said for one, said in zip(given, own, strict=True)):
            raise UsageError("shuffle, seed and shuffle_window belong in the run's file.")
        return own

    def stage_at(self, step: int) -> RunStage:
        return self.stages[bisect_right(self.stages, step, key=lambda one: one.steps.start) - 1]


@dataclass(frozen=True)
class Sources:
    """The sources behind a dataset. A plain dataset has one, whose name is empty."""

    sizes: dict[str, int]
    fingerprints: dict[str, str]
    views: dict[str, View] = field(default_factory=dict)  # of those that are h5store's
    firsts: dict[str, int] = field(default_factory=lambda: {"": 0})  # each one's first index
    schedule: Schedule = field(default_factory=lambda: {0: {"": 1.0}})
    allow_change: bool = False
    allow_repeats: bool = False
    by_size: dict[str, int] = field(default_factory=dict)  # epochs' samples that set the weights
    planned_epoch: int | None = None  # the samples that a mixture's `epochs` add up to
    limits: dict[str, int] = field(default_factory=dict)  # the most samples under `max_epochs`
    plan: RunPlan | None = None

    @property
    def epoch_size(self) -> int:
        return self.planned_epoch or sum(self.sizes.values())

    @property
    def active(self) -> list[str]:
        """The sources that have a weight at some time."""
        return [name for name in self.sizes if any(name in now for now in self.schedule.values())]

    def part_of(self, name: str) -> tuple[str, float]:
        """Return what the user calls a source, and the share that it has of that one."""
        return self.plan.parts.get(name, (name, 1)) if self.plan else (name, 1)

    @property
    def all_ours(self) -> bool:
        return self.views.keys() == self.sizes.keys()


def size_of(dataset: object, name: str = "The dataset") -> int:
    if isinstance(dataset, str) or not isinstance(dataset, Sized):
        raise UsageError(f"{name} must have a len(), as HDF5Dataset(path) has: {dataset!r:.60}.")
    return len(dataset)


def fingerprint_of(dataset: object) -> str:
    fingerprint = getattr(dataset, "fingerprint", "")
    return fingerprint if isinstance(fingerprint, str) else ""


def samples_at(dataset: MapDataset, indices: list[int]) -> list[Item]:
    """Read from any map-style dataset, as torch's DataLoader does.

    It may wrap one of h5store's, and make new dicts of its samples. Those get their dataset back.
    """
    read_many, _last_read.spec = getattr(dataset, "__getitems__", None), None
    samples = list(read_many(indices)) if read_many else [dataset[index] for index in indices]
    spec = _last_read.spec
    return [
        Sample(one, spec) if spec and type(one) is dict and "input_ids" in one else one
        for one in samples
    ]


class Part(NamedTuple):
    """What one source gives to a batch."""

    name: str
    slots: list[int]
    rows: Indices
    samples: Samples | None  # None for another library's dataset


Read = Samples | list[Part]


@dataclass(frozen=True, eq=False)
class DatasetSpec:
    """A plain dataset has one pipeline, whose name is empty.

    A row is one of all the sources' stores, end to end. If those can be joined, a mixture makes
    its batches as one dataset does. Else each source gives dicts, and they are collated.
    """

    pipelines: Mapping[str, Pipeline]
    backend: Backend
    last_step: LastStep | None = None
    # Of a mixture:
    mixture: Sources | None = None
    foreign: Mapping[str, Any] = field(default_factory=dict)  # other libraries' datasets
    unshuffled: Stream | None = None

    @cached_property
    def sources(self) -> Sources:
        views = {name: pipeline.view for name, pipeline in self.pipelines.items()}
        if self.mixture:
            return replace(self.mixture, views=views)
        return Sources({"": views[""].size}, {"": views[""].fingerprint}, views)

    @cached_property
    def active(self) -> list[Pipeline]:
        """A source that never has a weight decides nothing."""
        return [self.pipelines[name] for name in self.sources.active if name in self.pipelines]

    @cached_property
    def lead(self) -> Pipeline | None:
        """The pipeline that collates."""
        return next(iter(self.active), None)

    @cached_property
    def joined(self) -> Pipeline | None:
        """One pipeline for all the sources, if there can be one."""
        lead, pipelines = self.lead, list(self.pipelines.values())
        if not self.mixture or not lead:
            return lead
        if self.calls_users_code or any(other.columns != lead.columns for other in pipelines):
            return None
        if any(record_differences(lead.schema, other.schema) for other in pipelines):
            return None
        return replace(lead, view=View.beside([pipeline.view for pipeline in pipelines]))

    @cached_property
    def isolated(self) -> bool:
        """Whether its samples keep documents apart, which a foreign collator could undo."""
        return any(pipeline.style.isolated for pipeline in self.active)

    @property
    def has_lengths(self) -> bool:
        stores = [pipeline.view.store for pipeline in self.pipelines.values()]
        return not self.foreign and all(store.layout.sequences for store in stores)

    @property
    def calls_users_code(self) -> bool:
        return bool(self.foreign) or any(one.calls_users_code for one in self.pipelines.values())

    def with_pipelines(self, change: Callable[[Pipeline], Pipeline]) -> "DatasetSpec":
        return replace(self, pipelines={name: change(p) for name, p in self.pipelines.items()})

    def request(self, indices: Sequence[int]) -> BatchRequest:
        """Check the indices that a user or another library's sampler asks for."""
        checked, positions = [], []
        for given in indices:
            index, first, size = integer("An index", given), 0, self.sources.epoch_size
            if self.mixture and index >= DIRECT:
                first, size = DIRECT, self._indices.total
            positions.append(checked_index(index - first, size))
            checked.append(first + positions[-1])
        return BatchRequest(checked, positions)

    def rows(self, indices: Indices) -> Indices:
        """Return the stored row behind each index."""
        if not self.unshuffled:
            return self.pipelines[""].view.rows(indices)
        direct, names = indices - DIRECT, list(self.sources.sizes)
        counted = np.flatnonzero(direct < 0)
        for name, (slots, drawn) in self.unshuffled.draw(indices[counted], {}).items():
            direct[counted[slots]] = drawn + self.sources.firsts[name] - DIRECT
        rows = np.empty_like(direct)
        for number, slots, offsets in self._indices.split(direct):
            view = self.sources.views.get(names[number])
            rows[slots] = (view.rows(offsets) if view else offsets) + self._rows.edges[number]
        return rows

    def read(self, request: BatchRequest) -> Read:
        """Return the checked samples of a request."""
        if self.joined:
            return self.joined.read(request.rows, request.shape.downloads)
        parts, names = [], list(self.sources.sizes)
        for number, slots, rows in self._rows.split(request.rows):
            pipeline = self.pipelines.get(names[number])
            read = pipeline.read(rows, request.shape.downloads) if pipeline else None
            parts.append(Part(names[number], slots.tolist(), rows, read))
        return parts

    def batch(self, read: Read, request: BatchRequest) -> Item:
        """Return what `collate` makes of `dicts`, without taking the batch apart if it can."""
        if self._has_removals:
            self._check_targets(read, request)
        if not (self.joined and isinstance(read, Samples)):
            return self.collate(self.dicts(read, request), request.padding)
        batch = self.joined.batch(read, request)
        if self.mixture and self.joined.with_index:
            batch |= self._index_keys(request)
        return self.finished(batch) if self.last_step else batch

    def dicts(self, read: Read, request: BatchRequest) -> list[Item]:
        if isinstance(read, Samples):
            assert self.joined
            dicts = self.joined.dicts(read, request)
        else:
            dicts = self._dicts_of_parts(read, request)
        if self.mixture and self.lead and self.lead.with_index:
            keys, names = self._index_keys(request), list(self.sources.sizes)
            for slot, number in enumerate(self._rows.parts(request.rows).tolist()):
                if names[number] in self.pipelines and isinstance(dicts[slot], dict):
                    dicts[slot].update({name: values[slot] for name, values in keys.items()})
        return dicts

    def dicts_at(self, indices: Sequence[int], read: Read | None = None) -> list[Item]:
        """Return the samples at some indices, which may have been `read` ahead."""
        if not len(indices):
            return []
        request = indices if isinstance(indices, BatchRequest) else self.request(indices)
        if not len(request.rows):
            self.request([min(request), max(request)])  # a sampler that was made for other data
            request = request.with_rows(self.rows(np.array(request, np.int64)))
        read = self.read(request) if read is None else read
        if self._has_removals and isinstance(indices, BatchRequest):
            self._check_targets(read, request)
        return self.dicts(read, request)

    def collate(self, dicts: list[Item], padding: Padding) -> Item:
        batch = self.lead.collate(dicts, padding) if self.lead else self.backend.collate(dicts)
        return self.finished(batch)

    def finished(self, batch: Item) -> Item:
        return self.last_step(batch, self.isolated) if self.last_step else batch

    @cached_property
    def _indices(self) -> Partition:
        return Partition.of(self.sources.sizes.values())

    @cached_property
    def _rows(self) -> Partition:
        """The sources of a run's other stages have none."""
        stores = {name: view.store for name, view in self.sources.views.items()} | {**self.foreign}
        return Partition.of(len(stores.get(name, ())) for name in self.sources.sizes)

    @cached_property
    def _has_removals(self) -> bool:
        return any(pipeline.has_removals for pipeline in self.pipelines.values())

    def _dicts_of_parts(self, parts: list[Part], request: BatchRequest) -> list[Item]:
        each = [
            self.pipelines[name].batcher.widths(samples, request.padding)
            for name, _, _, samples in parts
            if samples and request.padding.trim
        ]
        widths = np.max(each, axis=0).tolist() if each else None
        dicts: list[Item] = [None] * len(request)
        for name, slots, rows, samples in parts:
            if samples is None:
                given = samples_at(self.foreign[name], rows.tolist())
            else:
                given = self.pipelines[name].dicts(samples, request.part(slots, rows), widths)
            for slot, sample in zip(slots, given, strict=True):
                dicts[slot] = sample
        return dicts

    def _index_keys(self, request: BatchRequest) -> dict[str, Any]:
        numbers = self._rows.parts(request.rows)
        rows = request.rows - self._rows.edges[numbers]
        plan = self.sources.plan
        if plan:
            numbers = np.array([plan.sources.index(one) for one, _ in plan.parts.values()])[numbers]
        if request.filler:
            numbers[-request.filler :] = rows[-request.filler :] = -1
        keys = {"source_index": self.backend.array(numbers)}
        if self.joined:  # its own `index` counts over all the sources
            keys["index"] = self.backend.array(rows)
        return keys

    def _check_targets(self, read: Read, request: BatchRequest) -> None:
        each = [read] if isinstance(read, Samples) else [part.samples for part in read]
        whole = request.shape.to_come is None  # an update's loss is no mean
        if (
            whole
            and self.lead
            and not any(one is None or _has_target(one, self.lead) for one in each)
        ):
            warnings.warn(
                f"The batch at position {request.positions[0]:,} has no target left after "
                "without(), so a mean loss over it is NaN. Divide the summed loss by max(1, "
                "targets), or skip() the step.",
                stacklevel=2,
            )


def _has_target(samples: Samples, pipeline: Pipeline) -> bool:
    layout = pipeline.view.store.layout
    if layout.labelled:
        return bool((samples.marks[LABEL] >= 0).any())
    if layout.has_target_sequence:
        return bool(samples.sequences[-1].lengths.any())
    return layout.open_ended or any((tokens.flags & TARGET).any() for tokens in samples.sequences)


class Sample(dict[str, Any]):
    """A sample that knows its dataset, since a batch of such needs more than stacking."""

    def __init__(self, values: Mapping[str, Any], spec: DatasetSpec | None = None) -> None:
        super().__init__(values)
        self.spec = spec

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Batched(ABC):
    """A dataset or a mixture of h5store's. `spec` is for h5store's loaders, and is not public."""

    backend: ClassVar[Backend]
    spec: DatasetSpec

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        samples = self.spec.dicts_at(indices)
        if self.spec.isolated or self.spec.last_step:
            _last_read.spec = self.spec
        return [Sample(one, self.spec) if type(one) is dict else one for one in samples]

    def collate(self, samples: list[Item]) -> Item:
        """Make a batch of samples, as h5store's loaders do. Give it to another library's."""
        return self.spec.collate(samples, DEFAULT_PADDING)

    def during(self, names: Sequence[str]) -> Self:
        """Return what makes the batches of a run's stage, in which only some sources meet."""
        return self

    def with_spec(self, spec: DatasetSpec) -> Self:
        changed = copy.copy(self)
        changed.spec = spec
        return changed


def spec_of(dataset: object) -> DatasetSpec | None:
    return dataset.spec if isinstance(dataset, Batched) else None


def sources_of(dataset: object) -> Sources:
    if isinstance(dataset, Batched):
        return dataset.spec.sources
    return Sources({"": size_of(dataset)}, {"": fingerprint_of(dataset)})


def shared_last_step(specs: Collection[DatasetSpec]) -> LastStep | None:
    """Return the last step for batches that hold samples of all these datasets."""
    steps = [spec.last_step for spec in specs if spec.last_step]
    if not steps:
        return None
    unchecked = [spec for spec in specs if not spec.last_step]
    new_images = any(pipeline.images for spec in unchecked for pipeline in spec.pipelines.values())
    if new_images or any(step != steps[0] for step in steps):
        raise UsageError(
            "These datasets were made for different models, or for_model has not seen the images "
            "of one. Join or mix them first, and call for_model on the result."
        )
    return steps[0]


def check_backend(dataset: object, backend: Backend, name: str = "The dataset") -> None:
    if isinstance(dataset, Batched) and dataset.backend != backend:
        ours, other = "h5store.numpy", "h5store.loaders"
        if backend.name != "np":
            ours, other = other, ours
        raise UsageError(f"{name} comes from {other}. Make it with the class from {ours}.")
