"""What a sampler needs to know of a dataset, be it h5store's or another library's."""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Protocol

from h5store.batching.backend import Item
from h5store.errors import UsageError
from h5store.order.stream import Schedule
from h5store.views.view import View


class MapDataset(Protocol):
    """Any library's dataset with numbered samples."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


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
    by_size: dict[str, int] = field(
        default_factory=dict
    )  # samples an epoch, if they set the weights
    planned_epoch: int | None = None  # the samples that a mixture's `epochs` add up to
    limits: dict[str, int] = field(default_factory=dict)  # the most samples under `max_epochs`

    @property
    def epoch_size(self) -> int:
        return self.planned_epoch or sum(self.sizes.values())

    @property
    def active(self) -> list[str]:
        """The sources that have a weight at some time."""
        return [name for name in self.sizes if any(name in now for now in self.schedule.values())]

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
    """Read from any map-style dataset, as torch's DataLoader does."""
    read_many = getattr(dataset, "__getitems__", None)
    return list(read_many(indices)) if read_many else [dataset[index] for index in indices]
