"""The training loader for torch."""

from typing import Any

from h5store.loaders.base_loader import TorchLoader
from h5store.loaders.device import Device
from h5store.loaders.sampler import ResumableSampler
from h5store.loading.loader import ResumableLoader, sampler_for
from h5store.loading.sources import MapDataset


class RestartableDataLoader(ResumableLoader, TorchLoader):  # type: ignore[misc]
    """A DataLoader, for any map-style dataset, that resumes at the exact sample.

    Give the arguments of `ResumableSampler`, or one as `batch_sampler`. Documents are padded to
    the longest in the batch, up to `pad_to_multiple_of`, on the right, or prompts on the left,
    unless `padding_side` says otherwise. `trim_padding` cuts a batch of rows to its longest.
    `device` moves each batch there. Other keywords are DataLoader's.

    The cursor moves when a batch is handed out, not when a worker reads it. A new `iter()` goes
    on from the cursor, to the end of that epoch.
    """

    batch_sampler: ResumableSampler

    def __init__(
        self,
        dataset: MapDataset,
        batch_size: int | None = None,
        shuffle: bool | None = False,
        *,
        global_batch_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        num_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle_window: int | None = None,
        group_by_length: bool = False,
        permute_batch: bool = False,
        batch_sampler: ResumableSampler | None = None,
        trim_padding: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        device: Device | None = None,
        **options: Any,
    ) -> None:
        sampler = sampler_for(
            dataset,
            ResumableSampler,
            batch_sampler,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            num_samples=num_samples,
            rank=rank,
            world_size=world_size,
            shuffle_window=shuffle_window,
            group_by_length=group_by_length,
            permute_batch=permute_batch,
        )
        super().__init__(
            dataset,
            sampler,
            trim_padding=trim_padding,
            pad_to_multiple_of=pad_to_multiple_of,
            padding_side=padding_side,
            device=device,
            **options,
        )
