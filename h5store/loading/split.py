"""Named, disjoint parts of a dataset, and the small file that records them."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
import yaml
from pydantic import BaseModel, StrictInt, ValidationError

from h5store.batching.backend import Item
from h5store.errors import StateError, UnknownNameError, UsageError
from h5store.hashing import Indices, digest
from h5store.loading.spec import MapDataset, fingerprint_of, samples_at, size_of, spec_of
from h5store.order import selection
from h5store.order.stream import Source
from h5store.storage.folder import Location, replace_file
from h5store.urls import is_url, redact
from h5store.validation import checked_index, explain, integer, read_yaml
from h5store.views import contents
from h5store.views.sharing import shared_record

_FORMAT, _VERSION = "h5store-split", 1


class _File(BaseModel, extra="forbid"):
    format: Literal["h5store-split"]
    version: Literal[1]
    size: StrictInt
    fingerprint: str
    seed: StrictInt = 0
    by: str = "sample"
    ratios: dict[str, float] = {}
    indices: dict[str, list[StrictInt]] = {}


class SplitPart:
    """Some samples of another library's dataset."""

    def __init__(self, dataset: MapDataset, chosen: selection.Selection) -> None:
        self._dataset, self._chosen = dataset, chosen
        self.fingerprint = digest(chosen.recipe, [fingerprint_of(dataset)])

    def __len__(self) -> int:
        return self._chosen.size

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Item]:
        wanted = np.array([checked_index(index, len(self)) for index in indices], np.int64)
        return samples_at(self._dataset, self._chosen(wanted).tolist())


class Split(Mapping[str, Any]):
    """Disjoint random parts of any sized dataset, by name. `split["val"]` is a dataset."""

    _part_type = SplitPart

    def __init__(
        self,
        dataset: MapDataset,
        ratios: Mapping[str, float],
        seed: int = 0,
        *,
        by: str | None = None,
    ) -> None:
        self._attach(dataset)
        spec, seed = spec_of(dataset), integer("seed", seed)
        shared = spec and by is None and shared_record(spec.pipelines[""].view)
        if shared:
            raise UsageError(
                f"{shared}, so parts of it would be both trained on and held out. Split the "
                "documents with by='content', before any pack(). To split the "
                "samples even so, as a saved run may have, pass by='sample'."
            )
        if by in (None, "sample"):
            self._selections = selection.split(len(dataset), ratios, seed)
        elif spec and isinstance(by, str):
            bounds = selection.bounds(ratios)
            spans = [(float(bounds[name][0]), float(bounds[name][1])) for name in ratios]
            chosen = contents.parts(spec.pipelines[""].view, by, seed, spans)
            self._selections = {name: [part] for name, part in zip(ratios, chosen, strict=True)}
        else:
            raise UsageError(
                f"by is 'sample', or for an HDF5Dataset 'content' or a column, not {by!r:.60}."
            )
        self._made_by: dict[str, object] = {"seed": seed} | ({"by": by} if by else {})
        self._made_by["ratios"] = {name: float(ratio) for name, ratio in ratios.items()}

    def __getitem__(self, name: str) -> Item:
        part: Any = self._dataset
        for chosen in self._named(name):
            if spec_of(part):
                part = part.with_view(part.pipeline.view.picked(chosen))
            else:
                part = self._part_type(part, chosen)
        return part

    def __contains__(self, name: object) -> bool:
        return name in self._selections

    def __iter__(self) -> Iterator[str]:
        return iter(self._selections)

    def __len__(self) -> int:
        return len(self._selections)

    def __repr__(self) -> str:
        return f"<Split {', '.join(f'{name}: {len(self[name]):,}' for name in self)}>"

    def indices(self, name: str) -> Indices:
        """Return the indices of a part's samples in the whole dataset."""
        indices = np.arange(len(self[name]))
        for chosen in reversed(self._named(name)):
            indices = chosen(indices)
        return indices

    def save(self, path: Location) -> None:
        """Write the split to a YAML file, atomically."""
        identity = {"size": len(self._dataset), "fingerprint": fingerprint_of(self._dataset)}
        body = {"format": _FORMAT, "version": _VERSION} | identity | self._made_by
        with replace_file(_local(path)) as file:
            file.write(yaml.safe_dump(body, sort_keys=False, default_flow_style=None).encode())

    @classmethod
    def load(cls, path: Location, dataset: MapDataset) -> Self:
        """Read a saved split of `dataset`, or a YAML file of `name: [indices]`."""
        body = read_yaml(_local(path), StateError)
        now = Source(fingerprint_of(dataset), size_of(dataset), "")
        if body.get("format") != _FORMAT:
            identity = {"size": now.size, "fingerprint": now.fingerprint}
            body = {"format": _FORMAT, "version": _VERSION, "indices": body} | identity
        elif isinstance(body.get("version"), int) and body["version"] != _VERSION:
            version = body["version"]
            raise StateError(f"{path} has version {version}, not {_VERSION}. Upgrade h5store.")
        try:
            saved = _File.model_validate(body)
        except ValidationError as error:
            raise StateError(f"{path} is not a split file: {explain(error):.300}.") from None
        was = Source(saved.fingerprint, saved.size, "")
        if not was.same_data(now):
            raise StateError(f"{path} is a split of {was}, and this dataset has {now}.")
        if bool(saved.indices) == bool(saved.ratios):
            raise StateError(f"{path} must hold either ratios or lists of indices.")
        try:
            if saved.indices:
                return cls._listed(dataset, saved.indices)
            return cls(dataset, saved.ratios, saved.seed, by=saved.by)
        except UsageError as error:
            raise StateError(f"{path}: {error}") from None

    @staticmethod
    def exists(path: Location) -> bool:
        """Say whether a split file is there."""
        return os.path.isfile(_local(path))

    @classmethod
    def _listed(cls, dataset: MapDataset, indices: dict[str, list[int]]) -> Self:
        split = cls.__new__(cls)
        split._attach(dataset)
        split._made_by = {"indices": indices}
        split._selections = {
            name: [selection.Listed(some, len(dataset))] for name, some in indices.items()
        }
        taken = np.sort(np.concatenate([split.indices(name) for name in indices]))
        twice = taken[1:][taken[1:] == taken[:-1]]
        if len(twice):
            raise UsageError(f"Index {twice[0]} is listed twice, so the parts are not disjoint.")
        return split

    def _attach(self, dataset: MapDataset) -> None:
        size_of(dataset)
        spec = spec_of(dataset)
        if spec and spec.mixture:
            raise UsageError("A Mixture repeats samples, so split its sources, then mix the parts.")
        self._dataset = dataset

    def _named(self, name: str) -> list[selection.Selection]:
        if name not in self._selections:
            raise UnknownNameError(
                f"There is no part {name!r}, only {', '.join(self._selections)}."
            )
        return self._selections[name]


def _local(path: Location) -> str:
    if not isinstance(path, str | os.PathLike) or is_url(os.fspath(path)):
        raise UsageError(f"A split file has a local path, not {redact(repr(path)):.60}.")
    return os.path.expanduser(path)
