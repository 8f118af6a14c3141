"""A run's file as one mixture and one timeline.

A *part* is a source in one form: rows of some length and packing, or unpacked documents. The parts
of a source hold disjoint shares of its documents, so that none repeats because the form changed.
"""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, cast

from h5store.core.schema import Json
from h5store.errors import StateError, UsageError
from h5store.loading.config import RunConfig, SourceConfig, StageConfig
from h5store.loading.dataset import BaseDataset
from h5store.loading.mixture import BaseMixture
from h5store.loading.spec import Batched, RunPlan, RunStage
from h5store.opening import open_store
from h5store.order.selection import Selection, Share
from h5store.order.state import Snapshot
from h5store.order.stream import Stream, staged
from h5store.order.timeline import LAST, BatchConfig, Segment, Timeline
from h5store.packing.fit import choose_fit, rules_of
from h5store.urls import is_url
from h5store.views import contents
from h5store.views.contamination import decontaminate
from h5store.views.packed import PackOptions, pack
from h5store.views.recipes import rebuild
from h5store.views.seen import Seen
from h5store.views.view import View

_VIEW_KEYS = {"path", "where", "unique", "difference", "decontaminate", "without"}
_MOST_ROUNDS = 6  # of cutting shares again, where one would run out before the others


class Part(NamedTuple):
    source: str
    options: PackOptions | None
    full: bool  # each row is, but for the last
    stage: int  # the first that reads it


class _Size(NamedTuple):
    samples: Fraction  # that the whole source would make in this form
    tokens: Fraction  # in a sample


@dataclass(frozen=True)
class Layout:
    """Where a run's stages lie, for some sizes of its parts."""

    stages: list[RunStage]
    timeline: Timeline

    @cached_property
    def stream(self) -> Stream:
        """It knows only the weights."""
        weights = {stage.positions.start: stage.weights for stage in self.stages}
        return Stream(0, False, 0, {}, staged(weights))

    @cached_property
    def draws(self) -> dict[str, int]:
        return self.stream.draws_at(self.stages[-1].positions.stop)


class Run:
    """A file's sources, opened. `options` are arguments for every dataset, such as `cache_dir`."""

    def __init__(self, config: RunConfig, kind: type[BaseMixture], options: Json) -> None:
        self.config, self._kind = config, kind
        self.sources: dict[str, BaseDataset] = {}
        self.held_out: dict[str, BaseDataset] = {}
        for name, source in config.sources.items():
            self._open(name, source, options)
        self.parts: dict[str, Part] = {}
        self._stages = [
            (stage, self._parts_of(stage, number))
            for number, stage in enumerate(config.filled_stages())
        ]

    def dataset(self) -> BaseMixture:
        datasets = {name: self.sources[part.source] for name, part in self.parts.items()}
        bases = {name: source.pipeline.view for name, source in self.sources.items()}
        return self._mixture(datasets, *self._shared_out(bases, {}))

    def continued(self, dataset: Batched, run: Snapshot) -> Batched:
        """Return a run's dataset with the shares of a saved state, which an edit must not move."""
        views, mixture, saved = dataset.spec.sources.views, cast(BaseMixture, dataset), run.stream
        known = {name: source.fingerprint for name, source in saved.sources.items()}
        if all(known.get(name) == view.fingerprint for name, view in views.items()):
            return dataset
        bases = {}
        for name, part in self.parts.items():  # with all that has been blanked since
            store = views[name].store.children[0] if part.options else views[name].store
            bases[part.source] = self.sources[part.source].pipeline.view.on(store)
        kept = {}
        for name in filter(saved.sources.__contains__, self.parts):
            with contextlib.suppress(StateError):  # other data, which is refused if it was read
                kept[name] = self._saved_share(name, saved, bases[self.parts[name].source])
        return self._mixture(mixture.sources, *self._shared_again(bases, kept, run))

    def _shared_again(
        self, bases: Mapping[str, View], kept: dict[str, View], run: Snapshot
    ) -> tuple[dict[str, View], dict[str, View], Layout]:
        """Share a source anew among its parts ahead of the cursor, if an edit has spoilt theirs.

        They then borrow the documents that its other parts never reach.
        """
        pools, lenders = dict(bases), {self.parts[n].source for n in kept if _borrows(kept[n])}
        end = run.timeline.at(run.timeline.first_step(1)).start
        planned, new = Counter(run.stream.draws_at(end)), self.parts.keys() - kept.keys()
        for _ in range(_MOST_ROUNDS):  # other shares may change the draws a little
            documents, views, layout = self._shared_out(pools, kept)
            draws, settled = Counter(layout.draws), True
            for source, base in bases.items():
                own = {n: part for n, part in self.parts.items() if part.source == source}
                ahead = {n for n in own if layout.stages[own[n].stage].steps.start >= run.step}
                grown = {name for name in own if draws[name] > planned[name]}
                short = {name for name in grown & kept.keys() if draws[name] > views[name].size}
                roomy = any(draws[name] < views[name].size for name in own)
                reaches_lent = ahead and source in lenders and grown - ahead
                if not (ahead & new or (ahead & short and roomy) or reaches_lent):
                    continue
                kept, settled = {name: kept[name] for name in kept.keys() - ahead}, False
                begun = {name: views[name] for name in sorted(own.keys() - ahead) if name in kept}
                if begun:
                    unread = _unread(base, begun, draws, run.stream)
                    wanted = sum(draws[n] * documents[n].size / views[n].size for n in ahead)
                    # All documents a second time are better than a few of them again and again.
                    too_few = 2 * unread.size < wanted and (self._max_epochs(source) or 2) >= 2
                    pools[source] = base if too_few else unread
                    lenders.add(source)
            planned, new = planned | draws, set()
            if settled:
                break
        return documents, views, layout

    def _open(self, name: str, source: SourceConfig, options: Json) -> None:
        config, arguments = self.config, source.model_dump(exclude=_VIEW_KEYS)
        for key in ("image_dir", "cache_dir", "tokenizer", "image_processor"):
            path = arguments[key] and config.located(arguments[key])
            if path and (key.endswith("_dir") or os.path.exists(path)):  # else a name on the Hub
                arguments[key] = path
        arguments |= options
        access = arguments["storage_options"]
        with config.at("sources", name, "path"):
            paths = list(map(config.located, source.path))
            documents = self._kind.dataset_type(paths, **arguments)
            if not documents.spec.has_lengths:
                raise UsageError("A run counts tokens, and fields of your own have none.")
        with config.at("sources", name, "where"):
            documents = documents.where(source.where) if source.where else documents
        with config.at("sources", name, "unique"):
            documents = documents.unique() if source.unique else documents
        with config.at("sources", name, "difference"):
            if source.difference:
                paths = list(map(config.located, source.difference))
                documents = documents.difference(open_store(paths, storage_options=access))
        with config.at("sources", name, "decontaminate"):
            if source.decontaminate:
                from h5store.preprocess.inputs.benchmarks import read_items  # which is slow

                # A string that names no file could be taken for an item.
                paths = list(map(config.located, source.decontaminate))
                items = read_items([one if is_url(one) else Path(one) for one in paths], access)
                documents = documents.with_view(decontaminate(documents.pipeline.view, items)[0])
        with config.at("sources", name, "without"):
            documents = documents.without(source.without) if source.without else documents
        if config.held_out:
            with config.at("held_out"):
                ratios = {"train": 1 - config.held_out, "val": config.held_out}
                documents, self.held_out[name] = documents.split(ratios, by="content").values()
        with config.at("sources", name):
            if not len(documents):
                raise UsageError("None of its documents is left to train on.")
        self.sources[name] = documents

    def _parts_of(self, stage: StageConfig, number: int) -> list[str]:
        """Name the parts that a stage reads, by what their packing comes to."""
        names = []
        for source, dataset in self.sources.items():
            if stage.weights and not stage.weights.get(source):
                continue
            store, name = dataset.pipeline.view.store, f"{source}@stored"
            part = Part(source, None, False, number)
            if stage.seq_len and (store.width or (0,))[0] != stage.seq_len:
                options = PackOptions(
                    stage.seq_len, stage.packing, stage.overlong, stage.target_seq_len
                )
                with self.config.at("stages", number):
                    fit = choose_fit(store.layout.name, rules_of(store.schema), *options)
                name = f"{source}@{'x'.join(map(str, fit.widths))},{fit.packing},{fit.overlong}"
                part = Part(source, options, fit.packing == "concat", number)
            latest = next((n for n in reversed(self.parts) if self.parts[n].source == source), "")
            if name in self.parts:  # only the latest part goes on, since the others may have lent
                name = latest if name in (latest, latest.rpartition("#")[0]) else f"{name}#{number}"
            self.parts.setdefault(name, part)
            names.append(name)
        return names

    def _shared_out(
        self, pools: Mapping[str, View], kept: Mapping[str, View]
    ) -> tuple[dict[str, View], dict[str, View], Layout]:
        """Share each source's pool among the parts that are not `kept`, by what the run takes.

        Return the documents of each part, its samples, and the layout that follows.
        """
        sizes = {name: _guessed_size(pools[part.source], part) for name, part in self.parts.items()}
        draws, free = self._layout(sizes).draws, defaultdict[str, list[str]](list)
        for name, part in self.parts.items():
            if name not in kept:
                free[part.source].append(name)
        for _ in range(_MOST_ROUNDS):
            documents, uneven = dict(kept), False
            passes = {name: draws.get(name, 0) / size.samples for name, size in sizes.items()}
            for source, names in free.items():
                shares = _shares(pools[source], [passes[name] for name in names], self.config.seed)
                documents |= dict(zip(names, shares, strict=True))
            views = {name: self._packed(name, documents[name]) for name in self.parts}
            for name, view in views.items():
                source, options, full, _ = self.parts[name]
                share = Fraction(documents[name].size, len(self.sources[source]))
                tokens = options.seq_len if options and full else view.mean_tokens or 1
                sizes[name] = _Size(view.size / share, Fraction(tokens))
            layout = self._layout(sizes)
            draws = layout.draws
            for names in free.values():
                overall = sum(draws.get(name, 0) / sizes[name].samples for name in names)
                uneven |= len(names) > 1 and any(
                    draws.get(name, 0) > views[name].size * math.ceil(overall) for name in names
                )
            if not uneven:
                break
        return documents, views, layout

    def _packed(self, name: str, documents: View) -> View:
        source, options, _, stage = self.parts[name]
        with self.config.at("stages", stage):
            if not documents.size:
                raise UsageError(
                    f"The stages with other lengths leave it no document of {source!r}. To read "
                    "them again here, add the same store as a source with another name."
                )
            if not options:
                return documents
            seq_len, packing, overlong, target = options
            return View(pack(documents, seq_len, packing, overlong, target_seq_len=target))

    def _layout(self, sizes: Mapping[str, _Size]) -> Layout:
        stages, starts, step, position = [], [], 0, 0
        for number, (stage, names) in enumerate(self._stages):
            shares = {name: sizes[name].samples for name in names}
            if stage.weights:
                given = {n: Fraction(str(stage.weights[self.parts[n].source])) for n in names}
                shares = {name: given[name] / sizes[name].tokens for name in names}
            total, first = sum(shares.values()), (step, position)
            shares = {name: share / total for name, share in sorted(shares.items())}
            for size, count in _batches(stage, shares, sizes):
                starts.append((step, position, size))
                step, position = step + count, position + count * size
            with self.config.at("stages", number):
                if not first[1] < position <= LAST:
                    raise UsageError(f"It must have a sample, and the run at most {LAST:,}.")
            spans = range(first[0], step), range(first[1], position)
            weights = {name: float(share) for name, share in shares.items()}
            stages.append(RunStage(stage.global_batch_size or 1, weights, *spans))
        segments = (
            Segment(s, 0, 0, p, BatchConfig(size, position, False)) for s, p, size in starts
        )
        return Layout(stages, Timeline(tuple(segments)))

    def _saved_share(self, name: str, saved: Stream, base: View) -> View:
        recipe = saved.sources[name].recipe
        stores = {store.fingerprint: store for store in base.stores}
        view = rebuild(recipe[1] if self.parts[name].options else recipe, stores)
        picks: list[Selection] = []
        while view.pick and _is_shared_out(view.pick.recipe):
            picks.insert(0, view.pick)
            view = view.parents[0]
        if view.fingerprint != base.fingerprint:
            raise StateError(f"{name} had other documents.")
        for pick in picks:
            base = base.picked(pick)
        return base

    def _mixture(
        self,
        datasets: Mapping[str, BaseDataset],
        documents: Mapping[str, View],
        views: Mapping[str, View],
        layout: Layout,
    ) -> BaseMixture:
        self._check_passes(views, layout)
        parts, shares = {}, {}
        for name, (source, options, *_) in self.parts.items():
            pipeline, view = datasets[name].pipeline, views[name]
            pipeline = pipeline.packed(view) if options else replace(pipeline, view=view)
            parts[name] = datasets[name].with_pipeline(pipeline)
            shares[name] = source, documents[name].size / len(self.sources[source])
        config, names = self.config, list(self.sources)
        order = config.shuffle, config.seed, config.shuffle_window
        plan = RunPlan(layout.stages, layout.timeline, names, shares, self.continued, *order)
        mixture = self._kind.of_run(parts, plan, config.allow_repeats)
        for number, stage in enumerate(layout.stages):
            with self.config.at("stages", number):
                mixture.during(list(stage.weights))
        return mixture

    def _max_epochs(self, source: str) -> float | None:
        limits = self.config.max_epochs
        return limits.get(source) if isinstance(limits, dict) else limits

    def _check_passes(self, views: Mapping[str, View], layout: Layout) -> None:
        for number, stage in enumerate(layout.stages):
            draws = layout.stream.draws_at(stage.positions.stop)
            for name in stage.weights:
                source, passes = self.parts[name].source, draws[name] / views[name].size
                most = self._max_epochs(source)
                with self.config.at("stages", number):
                    if most and draws[name] > round(most * views[name].size):
                        raise UsageError(
                            f"By its end, the run takes {passes:,.4g} passes over {source!r}, and "
                            f"max_epochs is {most:g}. Lower the weight, shorten the stage, or "
                            "raise max_epochs."
                        )


def _guessed_size(documents: View, part: Part) -> _Size:
    """A guess is enough for the first shares, and needs no packing."""
    tokens = documents.mean_tokens or Fraction(1)
    if not part.options:
        return _Size(Fraction(documents.size), tokens)
    seq_len = Fraction(part.options.seq_len)
    return _Size(documents.size * tokens / seq_len, seq_len)


def _batches(
    stage: StageConfig, shares: Mapping[str, Fraction], sizes: Mapping[str, _Size]
) -> list[tuple[int, int]]:
    """Return a stage's batch sizes, each with its steps. An epoch may end in a short batch."""
    size = stage.global_batch_size or 1
    if stage.epochs:
        epoch, passes = sum(sizes[name].samples for name in shares), Fraction(str(stage.epochs))
        ends = [count * epoch for count in range(math.ceil(passes))] + [passes * epoch]
        epochs = [divmod(stop - start, size) for start, stop in pairwise(map(round, ends))]
        batches = [batch for whole, left in epochs for batch in [(size, whole), (left, 1)]]
        return [batch for batch in batches if all(batch)]
    tokens = sum(shares[name] * sizes[name].tokens for name in shares)
    return [(size, stage.steps or math.ceil(Fraction(stage.tokens or 0, size) / tokens))]


def _shares(documents: View, wanted: list[Fraction], seed: int) -> list[View]:
    if len(wanted) < 2:
        return [documents] * len(wanted)
    least, total = Share.least(documents.size), sum(wanted) or 1
    edges = [Fraction(0), *accumulate(max(one / total, least) for one in wanted)]
    bounds = pairwise(float(edge / edges[-1]) for edge in edges)
    return [documents.picked(Share(documents.size, seed, low, high)) for low, high in bounds]


def _is_shared_out(recipe: list[object]) -> bool:
    match recipe:
        case ["share", *_] | ["difference", ["seen", *_], _]:
            return True
    return False


def _borrows(share: View) -> bool:
    """Whether a share is cut from the documents that other parts were not to reach."""
    if not (share.pick and _is_shared_out(share.pick.recipe)):
        return False
    return share.pick.recipe[0] == "difference" or _borrows(share.parents[0])


def _unread(base: View, parts: Mapping[str, View], draws: Mapping[str, int], saved: Stream) -> View:
    """Return the documents that some parts' draws leave unread."""
    counts = [max(1, draws.get(name, 0)) for name in parts]
    *starts, total = accumulate(counts, initial=0)
    in_turn = staged({start: {name: 1.0} for start, name in zip(starts, parts, strict=True)})
    sources = {name: saved.sources[name] for name in parts}
    stream = Stream(saved.seed, saved.shuffle, saved.window, sources, in_turn)
    timeline = Timeline().with_config(0, BatchConfig(total, total, False))
    return base.picked(contents.difference(base, Seen(Snapshot(stream, timeline, 1), parts)))
