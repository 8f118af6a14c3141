"""Model Zoo's LLaVA data processor, as a thin layer over HDF5Dataset and its loader."""

import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from h5store.batching.backend import Batch
from h5store.batching.batcher import Batcher, make_filler
from h5store.batching.images import loading as images
from h5store.batching.images.collate import Pixels
from h5store.batching.images.transforms import Rng, parse
from h5store.batching.pipeline import Pipeline
from h5store.batching.request import BatchRequest
from h5store.batching.styles import Style
from h5store.core.images import upright_8_bit
from h5store.core.samples import Fields, Samples
from h5store.errors import DataError, UsageError
from h5store.interop.modelzoo import features as naming
from h5store.interop.modelzoo import rows
from h5store.interop.modelzoo.folders import NoCacheError
from h5store.loaders.backend import TORCH
from h5store.loaders.dataset import HDF5Dataset, Mixture
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.sampler import ResumableSampler
from h5store.opening import open_store
from h5store.order import selection
from h5store.source import Source
from h5store.storage.folder import Location
from h5store.validation import explain, read_yaml

_BLANK_SIZE = (224, 224)  # where image_data_size does not say
_DEPRECATED = ("vocab_size", "bos_token_id", "pos_token_id", "mixed_precision")


def _ranges(text: str) -> str:
    selection.subset(text, 0)
    return text


Folders = str | Path | Annotated[list[str | Path], Field(min_length=1)]
Subset = Annotated[str, AfterValidator(_ranges)]


class MixturePart(BaseModel, extra="forbid"):
    data_dir: Folders
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    data_subset: Subset | None = None


class LlavaHDF5MapDataProcessorConfig(BaseModel, extra="forbid"):
    """The keys of Model Zoo's config of the same name. Any other is refused."""

    data_processor: Literal["LlavaHDF5MapDataProcessor"] = "LlavaHDF5MapDataProcessor"
    data_dir: Folders | None = None
    mixture: Annotated[list[MixturePart], Field(min_length=1)] | None = None
    batch_size: PositiveInt  # over all ranks
    shuffle: bool = False
    shuffle_seed: int = 0
    drop_last: bool = True
    pad_last: bool = False
    num_samples: PositiveInt | None = None
    data_subset: Subset | None = None
    max_sequence_length: PositiveInt | None = None
    sort_files: bool = True
    use_vsl: bool | None = None  # by default, where the data was packed for it
    use_worker_cache: bool | Path = False
    img_data_dir: str | Path | None = None
    image_data_size: Annotated[list[PositiveInt], Field(min_length=3, max_length=3)] | None = None
    transforms: list[dict[str, Any] | Callable[[Any], Any]] = []
    dataset_map_fn: Callable[[Any], Any] | None = None  # never a name: a file must not run code
    num_workers: NonNegativeInt = 0
    prefetch_factor: PositiveInt | None = 10
    persistent_workers: bool = True
    vocab_size: object = None
    bos_token_id: object = None
    pos_token_id: object = None
    mixed_precision: object = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.data_dir is None) == (self.mixture is None):
            raise ValueError("give either data_dir or mixture")
        if self.mixture and self.data_subset:
            raise ValueError("in a mixture, each source has its own data_subset")
        parse(self.transforms, to_tensor=True)
        for name in _DEPRECATED:
            if getattr(self, name) is not None:
                message = f"{name} is deprecated and has no effect. Remove it from the config."
                warnings.warn(message, DeprecationWarning, stacklevel=3)
        return self


Config = LlavaHDF5MapDataProcessorConfig


class LlavaHDF5MapDataProcessor:
    """Loads native or Model Zoo stores as Model Zoo's LLaVA model takes them.

    `config` is a LlavaHDF5MapDataProcessorConfig, a dict of its keys, or a YAML file of them.
    Batches hold `text_input_ids`, `loss_mask`, `labels`, `key_padding_mask` and `image_data`.
    """

    def __init__(self, config: Config | Mapping[str, Any] | Location) -> None:
        self.config = config = _validated(config)
        self.dataset: HDF5Dataset | Mixture
        if config.mixture:
            parts = {str(number): part for number, part in enumerate(config.mixture)}
            sources = {
                n: self._source(part.data_dir, part.data_subset) for n, part in parts.items()
            }
            self.dataset = Mixture(sources, {name: part.weight for name, part in parts.items()})
        else:
            assert config.data_dir is not None
            self.dataset = self._source(config.data_dir, config.data_subset)
        size, count = config.batch_size, config.num_samples or len(self.dataset)
        sampler_type = _PaddingSampler if config.pad_last else ResumableSampler
        self.sampler: ResumableSampler = sampler_type(
            self.dataset,
            global_batch_size=size,
            shuffle=config.shuffle,
            seed=config.shuffle_seed,
            # The stream is endless, so what whole batches leave over opens the next epoch.
            num_samples=max(1, count // size) * size if config.drop_last else count,
        )

    def create_dataloader(self) -> RestartableDataLoader:
        """Return a loader over `dataset` that moves the cursor of `sampler`."""
        workers = self.config.num_workers
        return RestartableDataLoader(
            self.dataset,
            batch_sampler=self.sampler,
            num_workers=workers,
            prefetch_factor=self.config.prefetch_factor if workers else None,
            persistent_workers=self.config.persistent_workers and workers > 0,
        )

    def _source(self, folders: Folders, subset: str | None) -> HDF5Dataset:
        config, listed = self.config, folders if isinstance(folders, list) else [folders]
        groups = [listed] if config.sort_files else [[folder] for folder in listed]
        store = open_store([self._open(group) for group in groups])
        schema, map_fn = store.schema, config.dataset_map_fn
        if schema.unit == "documents":
            raise UsageError(
                f"{store.path} holds documents of any length. Give max_sequence_length."
            )
        if len(rows.next_token_prefixes(store)) != 1:
            kind = rows.kind_of(schema)
            raise UsageError(f"{store.path} holds {kind} rows, which a LLaVA model cannot take.")
        vsl = schema.packing == "best-fit" if config.use_vsl is None else config.use_vsl
        image_loader = _OneImage(
            parse(config.transforms, to_tensor=True),
            images.image_folder(store, config.img_data_dir, "img_data_dir"),
            TORCH,
            size=config.image_data_size,
        )
        dataset = HDF5Dataset(store, image_processor=False)
        pipeline = _FeaturePipeline(
            dataset.pipeline.view,
            Style("llava", vsl),
            TORCH,
            may_isolate=config.use_vsl is None,
            images=image_loader,
            stacked=map_fn is not None,
        )
        dataset = dataset.with_pipeline(pipeline)
        dataset = dataset.subset(subset) if subset else dataset
        return dataset.with_transform(partial(_mapped, map_fn)) if map_fn else dataset

    def _open(self, folders: list[str | Path]) -> Source:
        options: dict[str, Any] = {"seq_len": self.config.max_sequence_length}
        cache = self.config.use_worker_cache
        if cache:
            options["cache_dir"] = _own_cache() if cache is True else cache
        while True:
            try:
                return open_store(folders, **options)
            except NoCacheError:
                advice = "To cache them, convert them with `h5store import`."
                warnings.warn(f"Model Zoo's own shards are read in place. {advice}", stacklevel=4)
                del options["cache_dir"]
            except naming.NoNamesError as error:  # Model Zoo's processor never reads the names
                if not error.usual:
                    raise
                options["features"] = error.usual


def _validated(config: object) -> Config:
    if isinstance(config, Config):
        return config
    where = os.fspath(config) if isinstance(config, str | os.PathLike) else "The config"
    given = read_yaml(config) if isinstance(config, str | os.PathLike) else config
    if not isinstance(given, Mapping):
        raise UsageError(f"A config is a dict or the path of a YAML file, not {given!r:.60}.")
    try:
        return Config.model_validate(dict(given))
    except ValidationError as error:
        raise UsageError(f"{where}: {explain(error, Config.model_fields).rstrip('.')}.") from None


def _own_cache() -> str:
    """Return a folder on the machine's own disk, as a home folder often is not."""
    path = os.path.join(tempfile.gettempdir(), f"h5store-shards-{os.getuid()}")
    os.makedirs(path, 0o700, exist_ok=True)
    if os.lstat(path).st_uid != os.getuid():
        raise UsageError(f"{path} belongs to another user. Give use_worker_cache a folder.")
    return path


@dataclass(frozen=True, eq=False)
class _FeatureBatcher(Batcher):
    """Gives LLaVA's features, or those that `_mapped` stacks: a Model Zoo sample's own, if any."""

    stacked: bool = False

    def dicts(
        self, samples: Samples, request: BatchRequest, widths: Sequence[int] | None = None
    ) -> list[Batch]:
        filler = np.s_[len(request) - request.filler :]
        if self.stacked and rows.kind_of(self.schema) == "causal":
            names = self.schema.details["features"]
            features = {name: samples.columns[name].values.astype(np.int32) for name in names}
            features[rows.mask_name(names, "")][filler] = 0
        else:
            features = rows.features(samples, self.schema, "", llava=True, vsl=self.style.isolated)
        if not self.stacked:
            del features[rows.SLOTS]
        make_filler(features, filler)
        each = zip(*map(torch.from_numpy, features.values()), strict=True)
        return [dict(zip(features, values, strict=True)) for values in each]


@dataclass(frozen=True, eq=False)
class _FeaturePipeline(Pipeline):
    stacked: bool = False

    @cached_property
    def fields(self) -> Fields:
        return rows.feature_fields(self.view.store)._replace(images=bool(self.schema.images))

    @cached_property
    def batcher(self) -> Batcher:
        store = self.view.store
        described = store.schema, store.layout, store.width
        return _FeatureBatcher(*described, self.style, self.backend, {}, stacked=self.stacked)


def _mapped(map_fn: Callable[[Any], Any], sample: dict[str, torch.Tensor]) -> dict[str, Any]:
    image = sample.pop("image_data")
    mapped = map_fn(torch.stack(list(sample.values())).numpy())
    if not isinstance(mapped, Mapping):
        raise UsageError(f"dataset_map_fn must return a dict, not {mapped!r:.60}.")
    return {**mapped, "image_data": image}


@dataclass(frozen=True)
class _OneImage(images.ImageLoader):
    """Loads images as Model Zoo does: one for each row, which is black if the row has none."""

    size: list[int] | None = None

    def of(
        self, stored: Sequence[bytes], where: str, rng: Rng, sample: Mapping[str, Any]
    ) -> Pixels:
        if len(stored) > 1:
            raise DataError(
                f"{where} has {len(stored)} images, and image_data holds one. Load such rows with "
                "HDF5Dataset, which gives them all."
            )
        if stored:
            image = self.decoded(stored[0], where)
        else:
            image = Image.new("RGB", (self.size[2], self.size[1]) if self.size else _BLANK_SIZE)
        [pixels] = self.pixels([image], rng, where)["pixel_values"]
        if self.size and list(pixels.shape) != self.size:
            raise UsageError(
                f"{where}: the transforms give {list(pixels.shape)}, and image_data_size is "
                f"{self.size}. Add a resize or a crop."
            )
        return {"image_data": pixels}

    def converted(self, image: Image.Image) -> Image.Image:
        """Drop transparency, which leaves the colours that lie under it."""
        return upright_8_bit(image).convert("RGB")

    def file_of(self, name: str) -> str:
        """Follow the links in the image folder, which are its owner's choice, unlike a stored path.

        `..` is resolved before any link, so that it cannot climb out of a linked folder.
        """
        assert self.folder
        return images.file_within(os.path.normpath(os.path.join(self.folder, name)), self.folder)


class _PaddingSampler(ResumableSampler):
    """Fills an epoch's last batch with rows that have no targets."""

    _pad_last = True
