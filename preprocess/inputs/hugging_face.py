"""Data sets of the optional `datasets` library: by name, saved to disk, or in memory."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from h5store.errors import UsageError
from h5store.preprocess.inputs.formats import arrow
from h5store.preprocess.inputs.input import Input, ReadOptions, Record, Rows, StorageOptions
from h5store.preprocess.inputs.streams import read_errors
from h5store.urls import redact

if TYPE_CHECKING:
    from datasets import Dataset

DATASET = "dataset"  # in place of a format
_KINDS = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")


def is_dataset(source: object) -> bool:
    library = sys.modules.get("datasets")  # whoever holds one has imported it
    return isinstance(source, tuple(getattr(library, kind, ()) for kind in _KINDS))


def _library(problem: str) -> ModuleType:
    try:
        import datasets

        datasets.load_dataset  # noqa: B018  (a folder named datasets imports too)
    except (ImportError, AttributeError):
        raise UsageError(f"{problem} needs a library: pip install 'h5store[datasets]'.") from None
    return sys.modules["datasets"]


@dataclass
class _Records:
    name: str
    dataset: "Dataset"

    @property
    def rows(self) -> int | None:
        return len(self.dataset) if hasattr(self.dataset, "data") else None

    def __getitem__(self, index: int) -> Record:
        return next(iter(_Records(self.name, self.dataset.select(range(index, index + 1)))))

    def __iter__(self) -> Iterator[Record]:
        dataset = self.dataset
        with read_errors(self.name):
            transformed = getattr(dataset, "format", {}).get("type") == "custom"
            if dataset.features and not transformed:  # as Arrow, images stay encoded
                yield from arrow.batch_records(dataset.with_format("arrow").iter(128))
                return
            for row in dataset if transformed else dataset.with_format(None):
                yield {column: arrow.without_padding(cell) for column, cell in row.items()}


def _default_split(splits: dict[str, "Dataset"], options: ReadOptions) -> str:
    if len(splits) == 1:
        return next(iter(splits))
    return next((split for split in options.default_splits if split in splits), "train")


def _take_split(name: str, splits: dict[str, "Dataset"], wanted: str) -> "Dataset":
    if wanted in splits:
        return splits[wanted]
    library = _library(name)
    try:
        lengths = {split: len(dataset) for split, dataset in splits.items()}
        parts = library.ReadInstruction.from_spec(wanted).to_absolute(lengths)
        return library.concatenate_datasets(
            [splits[part.splitname].select(range(part.from_, part.to)) for part in parts]
        )
    except (ValueError, TypeError, IndexError):
        raise UsageError(
            f"{name} has no split {wanted!r}. Pass --split with one of: {', '.join(splits)}. "
            "A slice such as 'train[:10%]' works too, but not on a stream: use --limit there."
        ) from None


def from_object(name: str, dataset: "Dataset", options: ReadOptions) -> Input:
    other_splits = []
    if isinstance(dataset, dict):
        wanted = options.split or _default_split(dataset, options)
        if not options.split:
            other_splits = [str(split) for split in dataset if split != wanted]
        dataset = _take_split(name, dataset, wanted)
    elif options.split:
        dataset = _take_split(name, {str(dataset.split or "train"): dataset}, options.split)
    size = 0
    if hasattr(dataset, "data"):
        size = dataset.data.nbytes * len(dataset) // max(1, len(dataset.data))
    input = Input(name, size, DATASET, options, rows=Rows(_Records(name, dataset)))
    if dataset.features:
        input = arrow.described(input, dataset.features.arrow_schema)
    if other_splits:
        input.note(f"Splits left out: {', '.join(other_splits)}", "Choose one with --split.")
    return input


def from_disk(name: str, options: ReadOptions, storage: StorageOptions | None) -> Input:
    library = _library(f"{name} is a saved Hugging Face data set, which")
    with read_errors(name):
        return from_object(name, library.load_from_disk(name, storage_options=storage), options)


def from_name(given: str, options: ReadOptions, storage: StorageOptions | None) -> Input:
    name = redact(given)
    problem = f"{name}: "
    if not given.startswith("hf:"):
        problem += "no such file or folder, and "
    library = _library(f"{problem}loading it as a Hugging Face data set")
    try:
        loaded = library.load_dataset(
            given.removeprefix("hf:"),
            options.dataset_config,
            streaming=options.streaming,
            storage_options=storage,
        )
    except Exception as error:  # the hub, the network and each builder raise their own kinds
        cause = redact(" ".join(str(error.__cause__ or error).split()))
        raise UsageError(
            f"{problem}no Hugging Face data set loads by that name ({cause}). "
            "Check the spelling, and --dataset-config if the data set has several."
        ) from None
    return from_object(name, loaded, options)
