"""From a sampler's blocks to batches. Every loader does it through this, in a worker or not."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing

from h5store.batching.backend import Backend, Item
from h5store.batching.batcher import mark_filler_again
from h5store.batching.collate import finish, has_own_mask, refuse_joined_documents
from h5store.batching.request import DEFAULT_PADDING, BatchRequest, Padding, requests_of
from h5store.errors import UsageError
from h5store.loading.prefetch import read_ahead, reads_from_network
from h5store.loading.spec import Batched, DatasetSpec, MapDataset, Read, Sample, samples_at, spec_of
from h5store.order.sharding import SampleBlock
from h5store.packing.fit import LONGEST_ROW
from h5store.validation import integer


class BatchReader:
    """Makes the batches of any map-style dataset. `collate_fn` is the user's, or None."""

    def __init__(
        self,
        dataset: MapDataset,
        collate_fn: Callable[[list[Item]], Item] | None,
        padding: Padding,
        backend: Backend,
    ) -> None:
        self.dataset, self.padding, self.backend = dataset, padding, backend
        self.spec = spec_of(dataset)
        own = dataset.collate if isinstance(dataset, Batched) else None
        self._collate_fn = collate_fn or own or backend.collate
        # Samples may go straight into a batch, unless the user's collate function is between.
        self._direct = self.spec if _is_ours(own) and self._collate_fn == own else None
        if not self._direct and (padding.multiple > 1 or padding.side == "left"):
            raise UsageError(
                "pad_to_multiple_of and padding_side need the dataset's own collate. With a "
                "collate_fn, do the padding there."
            )

    def at(self, step: int) -> "BatchReader":
        """Return the reader for a step. Each stage of a run from a file has its own."""
        plan, dataset = self.spec and self.spec.sources.plan, self.dataset
        if not (plan and isinstance(dataset, Batched)):
            return self
        collate_fn = None if self._direct else self._collate_fn
        dataset = dataset.during(list(plan.stage_at(step).weights))
        return BatchReader(dataset, collate_fn, self.padding, self.backend)

    @property
    def samples_suffice(self) -> bool:
        """Whether a worker need only read samples, of which the loader can make the batch."""
        return bool(self._direct and self._direct.joined and not self._direct.calls_users_code)

    def requests(self, blocks: Iterable[SampleBlock]) -> Iterator[BatchRequest]:
        for block in blocks:
            rows = self.spec.rows(block.indices) if self.spec else block.indices
            yield from requests_of(block, rows, self.padding)

    def load(self, request: BatchRequest, read: Read | None = None) -> Item:
        """Return a request's batch. Its samples may have been `read` ahead."""
        if self._direct:
            return self._direct.batch(self._direct.read(request) if read is None else read, request)
        if self.spec and read is not None:
            dicts = self.spec.dicts_at(request, read)
        else:
            dicts = samples_at(self.dataset, request)
        spec = self.spec or next((one.spec for one in dicts if isinstance(one, Sample)), None)
        batch = collated(spec, self._collate_fn, dicts) if spec else self._collate_fn(dicts)
        if request.filler:
            rows = slice(len(request) - request.filler, len(request))
            mark_filler_again(batch, rows, self.backend)
        return batch

    def batches(self, requests: Iterator[BatchRequest], ahead: int) -> Iterator[Item]:
        """Load the requests without workers. Unless `ahead` is 0, threads read their samples."""
        if not (ahead and self.spec and (self._direct or reads_from_network(self.spec.sources))):
            yield from map(self.load, requests)
            return
        with closing(read_ahead(self.spec, requests, ahead)) as groups:
            for group, reads in groups:
                yield from map(self.load, group, reads)


def collated(
    spec: DatasetSpec, collate_fn: Callable[[list[Item]], Item], dicts: list[Item]
) -> Item:
    """Return what another's function makes of samples, with all that keeps documents apart."""
    if _is_ours(collate_fn):
        return spec.finished(collate_fn(dicts))
    packed = [
        one["position_ids"] for one in dicts if isinstance(one, Mapping) and "position_ids" in one
    ]
    batch = collate_fn(dicts)
    of_model_input = isinstance(batch, Mapping) and spec.backend.is_array(batch.get("input_ids"))
    if spec.lead and spec.isolated and of_model_input and not has_own_mask(batch):
        # The function may call the dataset's own, which drops what the model does not take.
        if spec.last_step and "position_ids" in spec.last_step.unwanted_keys - batch.keys():
            return spec.finished(batch)
        refuse_joined_documents(packed, batch)
        is_cut = math.prod(batch["input_ids"].shape) != sum(map(len, packed))
        if is_cut or "use_cache" not in batch:
            batch = finish(dict(batch), spec.lead.style, spec.backend)
    return spec.finished(batch)


def _is_ours(collate_fn: object) -> bool:
    return getattr(collate_fn, "__func__", None) is Batched.collate


def checked_padding(dataset: object, trim: bool, multiple: int | None, side: str | None) -> Padding:
    """Check a loader's arguments on padding against its dataset."""
    if side not in ("left", "right", None):
        raise UsageError(f"padding_side is 'right' or 'left', not {side!r}.")
    padding = Padding(
        bool(trim), integer("pad_to_multiple_of", multiple or 1, 1, LONGEST_ROW), side
    )
    spec = spec_of(dataset)
    if spec and spec.lead:
        if trim and spec.lead.view.store.width == ():
            raise UsageError(
                "A store of your own fields does not say what is padding, so none is trimmed."
            )
        for pipeline in spec.active:
            pipeline.check_padding(padding)
    elif not spec and padding not in (DEFAULT_PADDING, Padding(side="right")):
        name = "trim_padding" if trim else "pad_to_multiple_of or padding_side"
        raise UsageError(f"{name} needs an HDF5Dataset or a Mixture.")
    return padding
