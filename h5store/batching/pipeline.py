"""How one dataset's rows become a batch.

There are two routes: `Samples` straight into the `Batcher`, or for images and the user's
transforms, `Samples` to dicts, through that code, and into the `Collator`.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from h5store.batching.backend import Backend, Item
from h5store.batching.batcher import Batcher, mark_filler_again
from h5store.batching.collate import Collator, KeyKind, finish, round_up
from h5store.batching.columns import batch_types, unified
from h5store.batching.images.loading import ImageLoader
from h5store.batching.request import BatchRequest, Padding
from h5store.batching.styles import Style, can_isolate
from h5store.core.runs import Pieces
from h5store.core.samples import BLANK, LABEL, Fields, Samples
from h5store.core.schema import ColumnInfo, Schema
from h5store.errors import DataError, Error, UsageError
from h5store.hashing import Indices, key
from h5store.source import Source, documents_of
from h5store.storage.remote import RangesIgnoredError
from h5store.views.columns import by_sequence, fill_nulls
from h5store.views.view import View
from h5store.views.without import removals

_UNKNOWN_BYTES = 1 << 20
_PROBED = 256  # samples, among which two of different lengths are looked for


class Transform(NamedTuple):
    function: Callable[..., Item]
    takes_rng: bool

    @staticmethod
    def of(function: Callable[..., Item]) -> "Transform":
        if not callable(function):
            raise UsageError(f"A transform is a function of one sample, not {function!r:.60}.")
        try:
            return Transform(function, "rng" in inspect.signature(function).parameters)
        except (TypeError, ValueError):
            return Transform(function, False)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """It holds no state, so any worker can run it."""

    view: View
    style: Style
    backend: Backend
    may_isolate: bool = True  # the user left it open, so `pack` or a mixture may turn isolation on
    with_index: bool = False
    columns: Mapping[str, ColumnInfo] = field(default_factory=dict)
    images: ImageLoader | None = None
    image_token: int | None = None  # to put in the slots of Model Zoo's rows
    transforms: tuple[Transform, ...] = ()

    @property
    def schema(self) -> Schema:
        return self.view.store.schema

    @property
    def can_isolate(self) -> bool:
        return self.may_isolate and can_isolate(self.view.store, self.style.name)

    @property
    def calls_users_code(self) -> bool:
        """Such code may rely on the order of calls, or on its thread."""
        return bool(self.transforms or self.images)

    @cached_property
    def has_removals(self) -> bool:
        return bool(removals(self.view.store))

    @cached_property
    def batcher(self) -> Batcher:
        store = self.view.store
        options = self.style, self.backend, self.columns, self.with_index
        return Batcher(store.schema, store.layout, store.width, *options)

    @cached_property
    def fields(self) -> Fields:
        layout = self.view.store.layout
        needs_blanks = self.has_removals and (self.columns or layout.has_target_sequence)
        return Fields(
            marks=(LABEL,) * layout.labelled + (BLANK,) * bool(needs_blanks),
            columns=batch_types(self.columns),
            images=bool(self.images and self.schema.images),
            next_token=self.style.keep_last_target,
            shifted=self.style.name == "shifted",
            image_token=self.image_token,
        )

    def followed_by(self, other: "Pipeline") -> "Pipeline":
        if self._options != other._options:
            raise UsageError(
                "Datasets with other styles or transforms cannot be added together. If only one "
                "is packed with best-fit, give both isolate_documents=True."
            )
        columns = unified([self.columns, other.columns])
        return replace(self, view=View.join([self.view, other.view]), columns=columns)

    def packed(self, rows: View) -> "Pipeline":
        """Return this pipeline over its documents in rows. Best-fit isolates them by default."""
        style = self.style
        if self.can_isolate:
            style = replace(style, isolated=style.varlen or rows.store.schema.packing == "best-fit")
        return replace(self, view=rows, style=style)

    def check_padding(self, padding: Padding) -> None:
        """Refuse a loader's padding if it would have no effect, or a wrong one."""
        store = self.view.store
        left = padding.side == "left" and not store.layout.open_ended
        if padding.multiple == 1 and not left:
            return
        if self.style.varlen:
            raise UsageError(
                "varlen batches have no padding. Leave pad_to_multiple_of and padding_side out."
            )
        if store.width is not None and (left or not padding.trim):
            raise UsageError(
                "Rows have a fixed width, with their padding on the right. padding_side is for "
                "unpacked documents; pad_to_multiple_of is for those, or for trim_padding=True."
            )
        if left and self.style.name == "shifted":
            raise UsageError("Shifted batches have no attention mask to hide padding on the left.")

    def extents(self, rows: Indices) -> Indices:
        """Return `Source.extents` as the model meets them: pieces count only if kept apart."""
        store = self.view.store
        if store.width and store.schema.packing == "concat" and not self.style.isolated:
            return Source.extents(store, rows)  # full rows, which need no look at the index
        extents = store.extents(rows)
        if not self.style.isolated:
            extents[:, 1] = extents[:, 0] ** 2
        return extents

    def widths(self, lengths: Indices, padding: Padding) -> Indices:
        """Return the width of each of [samples, sequences] in a batch of just that sample."""
        store, widths = self.view.store, lengths
        if store.layout.paired:
            widths = lengths.max(axis=1, keepdims=True).repeat(2, axis=1)
        if not self.style.varlen:
            widths = -(-np.maximum(widths, 1) // padding.multiple) * padding.multiple
            if store.width is not None:
                widths = np.clip(widths, 0 if padding.trim else store.width, store.width)
        blank = self.images.blank if self.images else None  # any batch may be one without images
        return widths + (round_up(blank.slots, padding.multiple) if blank else 0)

    def read(self, rows: Indices, downloads: bool = True) -> Samples:
        """Unless it `downloads`, a shard that has no copy in the cache is read where it lies."""
        store, fields, samples = self.view.store, self.fields, None
        if not downloads or (self._last_rows and not self._last_rows.isdisjoint(rows.tolist())):
            with contextlib.suppress(RangesIgnoredError):
                samples = store.read(rows, fields._replace(downloads=False))
        if samples is None:
            samples = store.read(rows, fields)
        if not fields.columns or store.width is not None:  # packed rows give a batch's columns
            return samples
        fill_nulls(store, rows, samples, fields)
        if all(info.kind != "token" for info in fields.columns.values()):
            return samples
        slots = np.arange(len(rows))
        whole = [Pieces(slots, slots, 0 * slots, tokens.lengths) for tokens in samples.sequences]
        columns = by_sequence(
            documents_of(store, "columns"), rows, samples, fields, whole, len(rows)
        )
        return samples._replace(columns=columns)

    def read_batches(self, batches: Sequence[Indices], downloads: Sequence[bool]) -> Samples:
        """Read the rows of several batches at once, which takes far fewer calls of numpy."""
        if self._last_rows or not all(downloads):
            return Samples.join(list(map(self.read, batches, downloads)))
        return self.read(np.concatenate(batches))

    @cached_property
    def sample_bytes(self) -> int:
        """About how much memory a sample takes once it is read."""
        store, record = self.view.store, self.schema.dtype.itemsize
        if store.width is not None:
            return record + sum(store.width)
        return 5 * store.tokens // len(store) + 64 if store.tokens else _UNKNOWN_BYTES

    def batch(self, samples: Samples, request: BatchRequest) -> Item:
        if self.calls_users_code:
            return self.collate(self.dicts(samples, request), request.padding)
        return self.batcher(samples, request)

    def dicts(
        self, samples: Samples, request: BatchRequest, widths: Sequence[int] | None = None
    ) -> list[Item]:
        """Return each sample as the user gets it. A mixture gives the `widths` of all its parts."""
        dicts = self.batcher.dicts(samples, request, widths)
        places = list(zip(request.rows.tolist(), request.positions, strict=True))
        if self.images:
            seed = int(key("images", request.seed))
            for slot, (row, position) in enumerate(places):
                rng, where = (
                    np.random.default_rng([seed, position]),
                    f"{self.view.store.path}, row {row}",
                )
                stored = samples.images[slot] if samples.images else ()
                dicts[slot].update(self.images.of(stored, where, rng, dicts[slot]))
        if not self.transforms:
            return dicts
        seed = int(key("transform", request.seed))
        for slot, (row, position) in enumerate(places):
            dicts[slot] = self._transformed(dicts[slot], row, [seed, position])
            if slot >= len(dicts) - request.filler:
                mark_filler_again(dicts[slot], None, self.backend)
        return dicts

    def collate(self, dicts: list[Item], padding: Padding) -> Item:
        collator = self.batcher.collator
        if self.transforms and self._could_mistake_keys(dicts, padding):
            collator = self._probed_collator
        if self.images:  # whose models work out their own positions
            return self.images.collate(dicts, replace(collator, counts_positions=False), padding)
        return finish(collator(dicts, padding, self.backend), self.style, self.backend)

    @property
    def _options(self) -> tuple[object, ...]:
        blank = bool(self.images and self.images.blank)
        return self.style, self.backend, self.with_index, self.transforms, self.images, blank

    @cached_property
    def _last_rows(self) -> set[int]:
        """A shard's last `concat` row ends in the next shard, which is seldom in the same window.

        Its few tokens there are read where they lie, so that they cost no download.
        """
        store = self.view.store
        if not any(leaf.cache for leaf in store.leaves) or not self.rows_cross_shards:
            return set()
        return set((store.shards.edges[1:-1] - 1).tolist())

    @property
    def rows_cross_shards(self) -> bool:
        concat = [part for part in self.view.store.walk() if part.schema.packing == "concat"]
        return any(len(part.children) == 1 or self.style.keep_last_target for part in concat)

    def _could_mistake_keys(self, dicts: list[Item], padding: Padding) -> bool:
        """Where all documents have one length, a transform's key may have it by chance."""
        layout = self.view.store.layout
        reshapes = padding.multiple > 1 or self.style.varlen or len(layout.sequences) > 1
        if not (self.batcher.unpadded and reshapes and isinstance(dicts[0], Mapping)):
            return False
        names = [name for name in dicts[0] if str(name).endswith(("input_ids", "labels"))]
        return any(len({np.shape(sample[name]) for sample in dicts}) == 1 for name in names)

    @cached_property
    def _probed_collator(self) -> Collator:
        """Learn which keys follow the tokens from the shortest and the longest of some samples."""
        lengths = self.view.lengths(np.arange(min(self.view.size, _PROBED)))
        rows = self.view.rows(np.array([lengths.argmin(), lengths.argmax()]))
        dicts = self.dicts(self.read(rows), BatchRequest.of_rows(rows))
        collator, names = self.batcher.collator, dicts[0].keys() & dicts[1].keys()
        per_token = collator.token_keys(
            {n: [dicts[0][n], dicts[1][n]] for n in names}, self.backend
        )
        stacked: dict[str, KeyKind] = dict.fromkeys(names - set(per_token), "stacked")
        return replace(collator, kinds={**stacked, **collator.kinds})

    def _transformed(self, sample: Item, row: int, seed: list[int]) -> Item:
        rng = None
        for function, takes_rng in self.transforms:
            if takes_rng:
                rng = rng or np.random.default_rng(seed)
            try:
                sample = function(sample, rng=rng) if takes_rng else function(sample)
            except Error:
                raise
            except Exception as error:
                where = f"{self.view.store.path}, row {row}"
                raise DataError(f"{where}: the transform raised {error!r}.") from error
            if sample is None:
                raise UsageError("The transform returned None. It must return the sample.")
        return sample
