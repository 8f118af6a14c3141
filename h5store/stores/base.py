"""What every store can do, wherever its rows come from, and several stores as one."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from h5store.display.sample import ShownSample, show_sample
from h5store.errors import StoreError, UsageError
from h5store.format.layouts import layout_of
from h5store.format.manifest import REPAIR, InputFile
from h5store.format.schema import Records, Schema
from h5store.hashing import digest
from h5store.io.shard_reader import ShardReader
from h5store.order.stream import groups
from h5store.packing import rules
from h5store.validation import checked_index


class Store(ABC):
    """Finished, read-only samples. `h5store.open` and `prepare` return one.

    `len(store)` counts its samples, `store[i]` is a dict of numpy values, and `fingerprint` stays
    the same when the store is moved or rebuilt.
    """

    path: str
    fingerprint: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def origin(self, index: int) -> list[tuple[str, int]]:
        """Return the file and line of each document in a sample, or [] where that is not known."""

    @abstractmethod
    def images(self, index: int) -> list[bytes] | list[str]:
        """Return a sample's encoded images, or their paths under the image folder."""

    @abstractmethod
    def show(self, index: int) -> ShownSample:
        """Return a sample as text with its targets marked, to print or to see in a notebook."""

    @abstractmethod
    def rejected(self) -> Iterator[dict[str, Any]]:
        """Yield the file, line, reason and message of each record that was left out."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, by the store's own tokenizer."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """Return what the store holds and how it was made, as plain data."""

    @abstractmethod
    def verify(self) -> None:
        """Read everything, and raise a StoreError that names each damaged file."""


class BaseStore(Store):
    """A store as the rest of the package sees it. Only the names of `Store` are public."""

    schema: Schema
    shard_sizes: list[int]  # the samples in each shard
    reader: ShardReader | None = None  # set where every sample is one record of a shard
    ascending = True  # False where its samples go back and forth between the shards
    uncached_remote = False  # every read is a request to a server
    _size: int

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        arrays = self.schema.unpack(self.read([checked_index(index, len(self))]))
        return {name: values[0] for name, values in arrays.items()}

    def __repr__(self) -> str:
        size = f"{len(self):,} {self.schema.unit}"
        return f"<h5store {self.path}: {size}, fingerprint {self.fingerprint}>"

    def origin(self, index: int) -> list[tuple[str, int]]:
        store, row = self.locate(checked_index(index, len(self)))
        return store.origin_of(row)

    def images(self, index: int) -> list[bytes] | list[str]:
        store, row = self.locate(checked_index(index, len(self)))
        return store.images_of(row)

    def show(self, index: int) -> ShownSample:
        return show_sample(self, index)

    def kept_columns(self, index: int) -> list[dict[str, Any]]:
        """Return the kept columns of each document in a sample, with None for a null."""
        store, row = self.locate(index)
        return [] if store is self else store.kept_columns(row)

    def rejected(self) -> Iterator[dict[str, Any]]:
        return iter(())

    def decode(self, ids: Sequence[int]) -> str:
        raise UsageError(f"{self.path} has no tokenizer, so its ids cannot be decoded.")

    def info(self) -> dict[str, Any]:
        rows = {"rows": len(self), "shards": len(self.shard_sizes)}
        schema = self.schema.model_dump(mode="json", include=set(Schema.model_fields))
        return {"path": self.path, "fingerprint": self.fingerprint} | rows | schema

    @abstractmethod
    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        """Return the records of samples that are in range. `ahead` may be wanted next."""

    @property
    def recipe(self) -> Any:
        """Plain data from which `trace` makes this store again out of stores on disk."""
        return self.fingerprint

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        """The files that its samples came from, where that is known."""
        return ()

    def locate(self, row: int) -> tuple["BaseStore", int]:
        """Return the single store that holds a sample, and the sample's number there."""
        return self, row

    def origin_of(self, row: int) -> list[tuple[str, int]]:
        """Do the work of `origin`, for a sample that `locate` has led to this store."""
        return []

    def images_of(self, row: int) -> list[bytes] | list[str]:
        """Do the work of `images`, for a sample that `locate` has led to this store."""
        return []


class JoinedStore(BaseStore):
    def __init__(self, stores: Sequence[BaseStore]) -> None:
        first = stores[0]
        for store in stores[1:]:
            differences = record_differences(first.schema, store.schema)
            if differences:
                raise UsageError(
                    f"{first.path} and {store.path} cannot be read as one: "
                    f"{'; '.join(differences)}."
                )
        self.stores = list(stores)
        self.starts = list(accumulate(map(len, stores), initial=0))
        self.path = ", ".join(dict.fromkeys(store.path for store in stores))
        self.fingerprint = digest("join", [store.fingerprint for store in stores])
        # Documents that were packed apart stay apart, whichever store comes first.
        self.schema = max((s.schema for s in stores), key=lambda s: s.packing == "best-fit")
        self.shard_sizes = [rows for store in stores for rows in store.shard_sizes]
        self._size = self.starts[-1]
        self.ascending = all(store.ascending for store in stores)
        readers = [store.reader for store in stores if store.reader]
        if len(readers) == len(stores):
            self.reader = ShardReader(readers[0].dtype, [s for r in readers for s in r.shard_sets])

    def rejected(self) -> Iterator[dict[str, Any]]:
        for store in self.stores:
            yield from store.rejected()

    def decode(self, ids: Sequence[int]) -> str:
        return self.stores[0].decode(ids)

    def verify(self) -> None:
        check_all(store.verify for store in self.stores)

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        if self.reader:
            return self.reader.read(rows, ahead)
        wanted = np.array(rows, np.int64)
        records = np.empty(len(wanted), self.schema.dtype)
        for part, slots in groups(np.searchsorted(self.starts, wanted, "right") - 1):
            records[slots] = self.stores[part].read((wanted[slots] - self.starts[part]).tolist())
        return records

    @property
    def recipe(self) -> Any:
        return ["join", *(store.recipe for store in self.stores)]

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        return tuple(input for store in self.stores for input in store.inputs)

    def locate(self, row: int) -> tuple[BaseStore, int]:
        part = bisect_right(self.starts, row) - 1
        return self.stores[part].locate(row - self.starts[part])


def check_all(checks: Iterable[Callable[[], object]], repair: str = REPAIR) -> None:
    """Run every check, and raise one error with a line for each failure."""
    problems = []
    for check in checks:
        try:
            check()
        except StoreError as error:
            problems.append(str(error).removesuffix(repair).strip())
    if problems:
        raise StoreError("\n".join([*problems, repair]))


def record_differences(first: Schema, second: Schema) -> list[str]:
    """Say why one reader could not serve both stores."""
    differences = first.differences(second)
    if first.images != second.images:
        differences.append(f"their images are {first.images} and {second.images} (use a Mixture)")
    elif not differences and _meanings(first) != _meanings(second):
        advice = ""
        if first.unit == "documents" and layout_of(first).packable and not first.tokenizer:
            advice = " (Megatron's files of two types need tokenizer= or --tokenizer)"
        differences.append(f"their fields have other types or meanings{advice}")
    return differences


def _meanings(schema: Schema) -> Any:
    # Each store of a join is truncated by its own rules, so those may differ.
    return schema.fields, schema.details | {rules.DETAIL: None}
