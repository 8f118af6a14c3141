"""The one dataset class: a view of stores, a batch style, and the user's transforms."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from h5store.batching.backend import Item
from h5store.batching.columns import chosen_columns, with_added
from h5store.batching.images import loading as images
from h5store.batching.images.transforms import Spec
from h5store.batching.pipeline import Pipeline, Transform
from h5store.batching.styles import choose_style
from h5store.core.schema import Json
from h5store.hashing import Indices
from h5store.loading.spec import Batched, DatasetSpec, shared_last_step
from h5store.loading.split import Split
from h5store.opening import open_store
from h5store.order import selection
from h5store.source import Store, Stores
from h5store.storage.folder import Location, StorageOptions
from h5store.validation import checked_index, integer
from h5store.views import contents, packed
from h5store.views.contamination import decontaminate
from h5store.views.scan import require_tokens
from h5store.views.seen import Seen
from h5store.views.view import View
from h5store.views.where import where
from h5store.views.without import without


class BaseDataset(Batched):
    """The documents or rows of a store, or of a list of stores, as dicts of arrays.

    `style` is "hf", "shifted" or "mlm". `isolate_documents` keeps the documents of a row from
    attending to each other, and is the default for best-fit stores. `varlen` also joins a batch
    into one row without padding, with the boundaries that flash and linear attention take.
    `with_index` adds `index`, the sample's row in `dataset.store`. `columns` names the kept
    columns that reach a batch. With `keep_last_target`, a shifted row in which a document goes
    on reads one token more, so that its last position has a target too.

    Images become `pixel_values` through a list of `image_transforms`, a transformers
    `image_processor` (or its name), or one after the other. `image_dir` holds those that are
    stored as paths. `blank_image` gives a batch without images one that leaves the loss as it is.
    `image_token_id` fills the image slots of Model Zoo shards.

    The other keywords, such as `seq_len` and `cache_dir`, are those of `h5store.open`.
    """

    _split_type = Split
    # What `decontaminate` left out: each one's `index` in `store`, `origin`, `item`, `item_origin`
    contaminated: Sequence[Json] = ()

    def __init__(
        self,
        path: Location | Store | Sequence[Location | Store],
        style: str = "hf",
        *,
        isolate_documents: bool | None = None,
        with_index: bool = False,
        varlen: bool = False,
        columns: Sequence[str] | None = None,
        keep_last_target: bool = False,
        mlm_probability: float = 0.15,
        image_processor: Any = None,
        image_transforms: Sequence[Spec] | None = None,
        image_dir: Location | None = None,
        blank_image: bool = False,
        image_token_id: int | None = None,
        seq_len: int | None = None,
        features: Sequence[str] | None = None,
        tokenizer: Location | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str = "50GB",
        storage_options: StorageOptions | None = None,
    ) -> None:
        store = open_store(
            path,
            seq_len=seq_len,
            features=features,
            tokenizer=tokenizer,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
        )
        chosen = choose_style(
            store, style, isolate_documents, varlen, mlm_probability, keep_last_target
        )
        token_id = images.token_of(store, image_token_id)
        image_loader = images.choose(
            store,
            image_processor,
            image_transforms,
            image_dir,
            blank_image,
            token_id,
            self.backend,
        )
        pipeline = Pipeline(
            View(store),
            chosen,
            self.backend,
            may_isolate=isolate_documents is None,
            with_index=with_index,
            columns=chosen_columns(store, columns),
            images=image_loader,
            image_token=token_id if image_loader else None,
        )
        self.spec = DatasetSpec({"": pipeline}, self.backend)

    @property
    def pipeline(self) -> Pipeline:
        return self.spec.pipelines[""]

    @property
    def store(self) -> Store:
        """The whole store behind this dataset or view."""
        return self.pipeline.view.store

    @property
    def fingerprint(self) -> str:
        """Names the samples and their order, wherever the store lies."""
        return self.pipeline.view.fingerprint

    @property
    def lengths(self) -> Indices:
        """The tokens in each document, EOS included. Both sides of a pair count."""
        return self.pipeline.view.all_lengths()

    def __len__(self) -> int:
        return self.pipeline.view.size

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.store.path}: {len(self):,} samples>"

    def __getitem__(self, index: int | slice) -> Item:
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        return self.__getitems__([index])[0]

    def __add__(self, other: Any) -> Any:
        """Return two datasets or views, end to end, as one."""
        if not isinstance(other, BaseDataset):
            return NotImplemented
        joined = self.pipeline.followed_by(other.pipeline)
        last_step = shared_last_step([self.spec, other.spec])
        return self.with_spec(DatasetSpec({"": joined}, self.backend, last_step))

    def origin(self, index: int) -> list[tuple[str, int]]:
        """Return the file and line of each document in a sample."""
        [row] = self.spec.rows(np.array([checked_index(index, len(self))])).tolist()
        return self.store.origin(row)

    def with_transform(self, fn: Callable[..., Item]) -> Self:
        """Return a dataset whose samples pass through `fn`, in the workers.

        If `fn` has a parameter named `rng`, it gets a numpy Generator that depends only on the
        loader's seed and the sample's position, so a resumed run repeats it.
        """
        transforms = (*self.pipeline.transforms, Transform.of(fn))
        return self.with_pipeline(replace(self.pipeline, transforms=transforms))

    def with_columns(self, **columns: Any) -> Self:
        """Return these documents with more columns, which reach every batch.

        Each has one entry for every document of this view: a number, a string, an array of one
        shape, or an array with a value for each of its tokens. They change no fingerprint.
        """
        view, added = with_added(self.pipeline.view, columns)
        reaching = {**self.pipeline.columns, **added}
        return self.with_pipeline(replace(self.pipeline, view=view, columns=reaching))

    def where(self, expression: str) -> Self:
        """Return the documents that match, as in "score >= 3 and lang in ('en', 'de')".

        The expression compares kept columns and `tokens`. It is parsed, and never run as Python.
        """
        return self.with_view(where(self.pipeline.view, expression))

    def unique(self) -> Self:
        """Return the first of each set of documents with equal ids, masks, images and class."""
        return self._selected(contents.unique(self.pipeline.view))

    def difference(self, other: "BaseDataset | Seen | Stores") -> Self:
        """Return the documents that equal none of a dataset's, a store's or `loader.seen()`."""
        documents: contents.Documents
        if isinstance(other, BaseDataset):
            documents = other.pipeline.view
            require_tokens(other.pipeline.view.store, "`difference`")
        else:
            documents = other if isinstance(other, Seen) else View(open_store(other))
        return self._selected(contents.difference(self.pipeline.view, documents))

    def decontaminate(self, items: object) -> Self:
        """Return the documents that hold no item of a benchmark. `contaminated` lists the others.

        `items` is a list of files that `prepare` can read, of records or of texts, and each
        string is an item. A document holds one if runs of 8 tokens that they share cover more
        than half of it. Shorter items, and text that many records share, match nothing.
        """
        from h5store.preprocess.inputs.benchmarks import read_items  # which loading seldom needs

        view, report = decontaminate(self.pipeline.view, read_items(items))
        clean = self.with_view(view)
        clean.contaminated = [*self.contaminated, *report]
        return clean

    def pack(
        self,
        seq_len: int,
        packing: str | None = None,
        overlong: str | None = None,
        seed: int | None = None,
        *,
        target_seq_len: int | None = None,
    ) -> Self:
        """Return these documents in rows of `seq_len`.

        `packing` is "concat", "best-fit" or "none", and `overlong` is "split", "truncate" or
        "drop". Long text is split, and other long documents are an error until `overlong` is
        given. `seed` shuffles each shard's documents first.
        """
        rows = packed.pack(self.pipeline.view, seq_len, packing, overlong, seed, target_seq_len)
        return self.with_pipeline(self.pipeline.packed(View(rows)))

    def without(self, documents: str | Iterable[tuple[str, int]]) -> Self:
        """Return this dataset with some documents blanked, and all else where it was.

        Name them by (file, line), or by an expression as for `where`. Their ids become padding
        and their labels -100. Length, order and fingerprint stay, so a saved state resumes.
        """
        [view] = without([self.pipeline.view], documents)
        return self.with_view(view)

    def split(self, ratios: Mapping[str, float], seed: int = 0, *, by: str | None = None) -> Split:
        """Return disjoint random parts by name. Ratios that sum to 1 lose no sample.

        With `by="content"`, or the name of a kept column, a document's part follows from a hash
        of that and the seed. It keeps its part when the corpus grows, copies stay together, and
        the ratios hold on average. Without it they are exact, and where a record lies in several
        samples the split is refused, unless `by="sample"` accepts that.
        """
        return self._split_type(self, ratios, seed, by=by)

    def subsample(self, count: int, seed: int = 0) -> Self:
        """Return `count` random samples in stored order, or all if there are no more."""
        count = integer("count", count, 0)
        if count >= len(self):
            return copy.copy(self)
        salt = f"subsample of {len(self)}"
        return self._selected(selection.Sampled(len(self), count, integer("seed", seed), salt))

    def select(self, indices: Iterable[int]) -> Self:
        """Return the samples at these indices, in this order."""
        if isinstance(indices, range):
            ends = (indices[0], indices[-1]) if indices else ()
            if [checked_index(end, len(self)) for end in ends] == list(ends):
                return self._selected(selection.Ranges([indices]))
        return self._selected(selection.Listed(indices, len(self)))

    def subset(self, ranges: str) -> Self:
        """Return the samples within ranges of fractions, such as "0.1-0.3,0.7-1.0"."""
        return self._selected(selection.subset(ranges, len(self)))

    def _selected(self, chosen: selection.Selection) -> Self:
        return self.with_view(self.pipeline.view.picked(chosen))

    def with_pipeline(self, pipeline: Pipeline) -> Self:
        return self.with_spec(replace(self.spec, pipelines={"": pipeline}))

    def with_view(self, view: View) -> Self:
        return self.with_pipeline(replace(self.pipeline, view=view))
