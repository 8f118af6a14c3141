"""Several datasets drawn in exact proportions, and the shares that their weights stand for."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from h5store.batching.backend import Item
from h5store.batching.columns import unified
from h5store.batching.pipeline import Pipeline
from h5store.core.schema import Schema
from h5store.errors import UsageError
from h5store.hashing import Indices, digest
from h5store.loading.dataset import BaseDataset
from h5store.loading.spec import (
    DIRECT,
    Batched,
    DatasetSpec,
    RunPlan,
    Sources,
    check_backend,
    fingerprint_of,
    shared_last_step,
    size_of,
)
from h5store.order import selection
from h5store.order.stream import Source, Stream, staged
from h5store.order.timeline import LAST
from h5store.source import Store
from h5store.tokenizer import require_tokenizer
from h5store.validation import integer, suggest
from h5store.views.view import View
from h5store.views.without import without


class BaseMixture(Batched):
    """Datasets, or paths of stores, by name, drawn in proportion to `weights`.

    Without weights, sources count by their sizes. Each is shuffled by itself, and repeats only
    after it is used up. `schedule` maps a position, in samples over all ranks, to the weights
    from there on. With `allow_change`, a state that was saved under other weights or sources
    loads, and each source goes on at its next unseen sample. A new source that shares documents
    with what the run has read also needs `allow_repeats`. Sources `with_index` also give
    `source_index`, their place in `names`.

    With `unit="tokens"`, weights are shares of tokens, not of samples. `epochs` takes the place
    of weights: one epoch then holds that many passes over each source. `max_epochs`, a number or
    one by name, makes it an error to pass over a source more often.
    """

    dataset_type: ClassVar[type[BaseDataset]]

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        *,
        schedule: Mapping[int, Mapping[str, float]] | None = None,
        allow_change: bool = False,
        allow_repeats: bool = False,
        unit: str = "samples",
        epochs: Mapping[str, float] | None = None,
        max_epochs: float | Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError(f"Give the sources by name, as a dict, not {sources!r:.60}.")
        self.sources = {name: self._source(name, given) for name, given in sources.items()}
        sizes = {name: len(source) for name, source in self.sources.items()}
        views = {name: spec.pipelines[""].view for name, spec in self._specs().items()}
        counts = None
        if epochs is not None:
            if weights is not None or schedule or unit != "samples":
                raise UsageError(
                    "epochs fixes the shares, so leave weights, schedule and unit out."
                )
            weights = counts = samples_for(epochs, sizes)
        self._sample_sizes = sample_sizes(unit, sizes, views)
        shares = schedule_of(sizes, weights, schedule or {}, self._sample_sizes)
        self._set_up(
            schedule=shares,
            allow_change=allow_change,
            allow_repeats=allow_repeats,
            by_size=counts or (sizes if weights is None and not schedule else {}),
            planned_epoch=sum(counts.values()) if counts else None,
            limits=limits_of(max_epochs, sizes),
        )

    @classmethod
    def of_run(cls, parts: Mapping[str, BaseDataset], plan: RunPlan, allow_repeats: bool) -> Self:
        """Return the mixture of all of a run's stages. Only those of one stage need be alike."""
        mixture = cls.__new__(cls)
        mixture.sources = dict(parts)
        schedule = {stage.positions.start: stage.weights for stage in plan.stages}
        samples = plan.stages[-1].positions.stop
        mixture._set_up(
            schedule=schedule, allow_repeats=allow_repeats, planned_epoch=samples, plan=plan
        )
        return mixture

    def during(self, names: Sequence[str]) -> Self:
        pipelines = {name: one for name, one in self.spec.pipelines.items() if name in names}
        return self.with_spec(replace(self.spec, pipelines=_alike(pipelines, list(pipelines))))

    def _specs(self) -> dict[str, DatasetSpec]:
        return {name: one.spec for name, one in self.sources.items() if isinstance(one, Batched)}

    def _set_up(self, **order: Any) -> None:
        """`order` has the fields of `Sources` that do not follow from the sources themselves."""
        self.names, specs = list(self.sources), self._specs()
        ours = {name: spec.pipelines[""] for name, spec in specs.items()}
        sizes = {name: len(source) for name, source in self.sources.items()}
        described = Sources(
            sizes,
            {name: fingerprint_of(source) for name, source in self.sources.items()},
            firsts=dict(zip(sizes, accumulate(sizes.values(), initial=DIRECT), strict=False)),
            **order,
        )
        stages = staged(described.schedule)
        self.fingerprint = digest(
            described.fingerprints, [[stage.position, stage.weights] for stage in stages]
        )
        if not described.plan:
            ours = _alike(ours, [name for name in described.active if name in ours])
        foreign = {name: source for name, source in self.sources.items() if name not in ours}
        plain = {name: Source("", size, name) for name, size in sizes.items()}
        last_step, unshuffled = shared_last_step(specs.values()), Stream(0, False, 0, plain, stages)
        self._take(DatasetSpec(ours, self.backend, last_step, described, foreign, unshuffled))

    def __len__(self) -> int:
        return self.spec.sources.epoch_size

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(self.names)}: {len(self):,} samples>"

    def with_transform(self, fn: Callable[..., Item]) -> Self:
        """Return this mixture with `fn` added to each source's transforms."""
        if self.spec.foreign:
            raise UsageError("with_transform needs every source to be an HDF5Dataset.")
        pipelines = {n: source.with_transform(fn).pipeline for n, source in self.sources.items()}
        return self.with_spec(replace(self.spec, pipelines=pipelines))

    def without(self, documents: str | Iterable[tuple[str, int]]) -> Self:
        """Return this mixture with some documents blanked, in whichever sources they lie."""
        ours = self.spec.pipelines
        views = without([pipeline.view for pipeline in ours.values()], documents)
        blanked = {n: replace(ours[n], view=view) for n, view in zip(ours, views, strict=True)}
        return self.with_spec(replace(self.spec, pipelines=blanked))

    def with_spec(self, spec: DatasetSpec) -> Self:
        changed = super().with_spec(spec)
        changed._take(spec)
        return changed

    def _take(self, spec: DatasetSpec) -> None:
        ours = {
            name: self.sources[name].with_spec(DatasetSpec({"": one}, self.backend, spec.last_step))
            for name, one in spec.pipelines.items()
        }
        self.spec, self.sources = spec, self.sources | ours

    def _source(self, name: str, given: Any) -> Any:
        if not isinstance(name, str) or not name:
            raise UsageError(f"The name of a source must be text, not {name!r}.")
        if isinstance(given, BaseMixture):
            raise UsageError(f"Source {name!r} is a Mixture. List its sources in this one instead.")
        if isinstance(given, str | os.PathLike | Store):
            given = self.dataset_type(given)
        check_backend(given, self.backend, f"Source {name!r}")
        if not size_of(given, f"Source {name!r}"):
            raise UsageError(f"Source {name!r} is empty. Leave it out.")
        return given


def slots_by_source(mixture: BaseMixture, count: int, equal_lengths: bool) -> dict[str, Indices]:
    """Return which of a mixture's first `count` samples each source gives.

    With `equal_lengths` the samples will be made equally long, so that a share of tokens is the
    same share of samples.
    """
    stream = mixture.spec.unshuffled
    assert stream
    if equal_lengths:
        shares = stream.stages[0].weights
        in_unit = {name: shares[name] * float(mixture._sample_sizes[name]) for name in shares}
        total = sum(in_unit.values())
        stream = replace(stream, stages=staged({0: {n: s / total for n, s in in_unit.items()}}))
    drawn = stream.draw(np.arange(count), {})
    return {name: drawn[name][0] for name in mixture.names if name in drawn}


def _alike(pipelines: Mapping[str, Pipeline], active: list[str]) -> dict[str, Pipeline]:
    """Return sources whose samples fit in one batch, or say why they do not.

    Only the `active` ones decide. The others may have the rows and the style of an earlier stage.
    """
    if not active:
        return dict(pipelines)
    deciding = [pipelines[name] for name in active]
    isolated = any(pipeline.style.isolated for pipeline in deciding)
    adjusted = {}
    for name, pipeline in pipelines.items():
        if isolated and pipeline.can_isolate:
            pipeline = replace(pipeline, style=replace(pipeline.style, isolated=True))
        if name in active:
            pipeline = _with_images(pipeline, deciding)
        adjusted[name] = pipeline
    for first, second in pairwise(active):
        one, other = adjusted[first], adjusted[second]
        for pipeline in (one, other):  # else ids of two vocabularies could share a batch
            require_tokenizer(pipeline.view.store, "A Mixture")
        differences = _batch_schema(one).differences(_batch_schema(other))
        if (one.style, one.with_index) != (other.style, other.with_index):
            differences.append(
                "their style, isolate_documents, varlen, keep_last_target or with_index differ"
            )
        if differences:
            raise UsageError(f"{first!r} and {second!r} cannot be mixed: {'; '.join(differences)}.")
    columns = unified([pipeline.columns for pipeline in deciding])
    return adjusted | {name: replace(adjusted[name], columns=columns) for name in active}


def _batch_schema(pipeline: Pipeline) -> Schema:
    """Return the schema of h5store's own rows that give batches of the same keys and shapes."""
    schema, layout, width = pipeline.schema, pipeline.view.store.layout, pipeline.view.store.width
    if layout.name == schema.layout or not width:
        return schema
    return schema.model_copy(
        update={"layout": layout.name, "fields": layout.fields("uint32", width)}
    )


def _with_images(pipeline: Pipeline, others: list[Pipeline]) -> Pipeline:
    """Return a source that can collate the images of any other."""
    loaders = [other.images for other in others if other.images]
    if not loaders:
        return pipeline
    if pipeline.schema.images and not pipeline.images:
        path = pipeline.view.store.path
        raise UsageError(f"Other sources load images, so those of {path} must load.")
    blank = next((loader.blank for loader in loaders if loader.blank), None)
    return replace(pipeline, images=replace(pipeline.images or loaders[0], blank=blank))


def schedule_of(
    sizes: dict[str, int],
    weights: Mapping[str, float] | None,
    later: Mapping[int, Mapping[str, float]],
    sample_size: Mapping[str, Fraction],
) -> dict[int, dict[str, float]]:
    """Return shares that sum to 1 by position. Sources of weight 0 are left out.

    `sample_size` says how much of the weights' unit one sample of each source is.
    """
    if not isinstance(later, Mapping):
        raise UsageError(f"A schedule is a dict of weights by position, not {later!r:.60}.")
    given = {integer("A position in the schedule", at, 0): stage for at, stage in later.items()}
    last = max(given, default=0)
    if last > LAST:
        raise UsageError(f"The schedule names position {last:,}, and a run ends at {LAST:,}.")
    if weights is not None and 0 in given:
        raise UsageError("Both weights and the schedule give the weights at position 0.")
    by_size = weights is None and 0 not in given
    given.setdefault(0, sizes if weights is None else weights)
    schedule = {}
    for position, stage in given.items():
        shares = selection.shares(stage, "weight")
        _check_names(shares, sizes, "a weight")
        if position or not by_size:
            shares = {name: share / sample_size[name] for name, share in shares.items()}
        total = sum(shares.values())
        schedule[position] = {
            n: float(s / total) for n, s in sorted(shares.items()) if s / total > 1e-300
        }
    unnamed = sizes.keys() - {name for stage in given.values() for name in stage}
    if unnamed:
        raise UsageError(f"Source {min(unnamed)!r} has no weight. Give it one, even if that is 0.")
    return schedule


def sample_sizes(
    unit: str, sizes: Mapping[str, int], views: Mapping[str, View]
) -> dict[str, Fraction]:
    """Return how much of a unit each source's mean sample is."""
    if unit == "samples":
        return dict.fromkeys(sizes, Fraction(1))
    if unit != "tokens":
        raise UsageError(f"unit is 'samples' or 'tokens', not {unit!r}.")
    means = {}
    for name in sizes:
        mean = views[name].mean_tokens if name in views else None
        if not mean:
            raise UsageError(f"Source {name!r} does not count its tokens, so use unit='samples'.")
        means[name] = mean
    return means


def samples_for(epochs: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the samples that make so many passes over each source, rounded to nearest."""
    passes = selection.shares(epochs, "number of epochs")
    _check_names(passes, sizes, "a number of epochs")
    unnamed = sizes.keys() - passes.keys()
    if unnamed:
        raise UsageError(
            f"Source {min(unnamed)!r} has no number of epochs. Give it one, even if that is 0."
        )
    counts = {name: round(passes[name] * size) for name, size in sizes.items()}
    for name, count in counts.items():
        if passes[name] and not count:
            raise UsageError(f"{epochs[name]} epochs of {name!r} are less than one sample.")
    if sum(counts.values()) > LAST:
        raise UsageError(f"These epochs make more than the {LAST:,} samples that a run can have.")
    return counts


def limits_of(
    max_epochs: float | Mapping[str, float] | None, sizes: Mapping[str, int]
) -> dict[str, int]:
    """Return the most samples that may be drawn from each source that has a limit."""
    if max_epochs is None:
        return {}
    by_name = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(sizes, max_epochs)
    passes = selection.shares(by_name, "max_epochs")
    _check_names(passes, sizes, "a max_epochs")
    return {name: round(most * sizes[name]) for name, most in passes.items()}


def _check_names(given: Mapping[str, Fraction], sizes: Mapping[str, int], what: str) -> None:
    unknown = given.keys() - sizes.keys()
    if unknown:
        name = min(unknown)
        raise UsageError(f"There is {what} for {name!r}, but no source{suggest(name, sizes)}.")
