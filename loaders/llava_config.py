"""The settings of LlavaHDF5MapDataProcessor, under Model Zoo's names."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from h5store.batching.images.transforms import parse
from h5store.order import selection

_DEPRECATED = ("vocab_size", "bos_token_id", "pos_token_id", "mixed_precision")


def _ranges(text: str) -> str:
    selection.subset(text, 0)
    return text


Folders = str | Path | Annotated[list[str | Path], Field(min_length=1)]
Subset = Annotated[str, pydantic.AfterValidator(_ranges)]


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
    vocab_size: Any = None
    bos_token_id: Any = None
    pos_token_id: Any = None
    mixed_precision: Any = None

    @pydantic.model_validator(mode="after")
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
