"""The batch sampler around a run's cursor."""

import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from h5store.batching.request import requests_of
from h5store.core.schema import Json
from h5store.errors import StateError, UsageError
from h5store.hashing import digest
from h5store.inspection import tracing
from h5store.loading import checks
from h5store.loading.assign import Assignment, Limit
from h5store.loading.checks import problems_of_new
from h5store.loading.spec import Batched, MapDataset, RunPlan, Sources, sources_of, spec_of
from h5store.order import state
from h5store.order.cursor import Config, Cursor, EpochPlan
from h5store.order.grouping import LengthGroups
from h5store.order.ranks import Ranks
from h5store.order.resume import replanned, resumed
from h5store.order.sharding import SampleBlock, Sharding
from h5store.order.stream import Source, Stream, staged
from h5store.order.timeline import LAST, BatchConfig
from h5store.validation import integer
from h5store.views.recipes import seen_by, view_of
from h5store.views.removed import removed_from
from h5store.views.seen import Seen
from h5store.views.without import removals

_LARGEST_BATCH = 1 << 26
_FIXED = ("seed", "shuffle", "shuffle_window", "group_by_length", "permute_batch")


class Steering:
    """Reads and moves a run's cursor. A loader and its sampler share one."""

    _sampler: "Sampler"
    dataset: Any

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        _, timeline, step = self._sampler.snapshot()
        return timeline.at(step).epoch

    @property
    def step(self) -> int:
        """The number of the next global batch, from 0 and over all epochs."""
        return self._sampler.snapshot().step

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of another epoch. Just after a restore, an earlier one is empty.

        A loop need not call it: each epoch has its own order anyway.
        """
        epoch = integer("epoch", epoch, 0)
        if epoch and self._sampler.sources.plan:  # a run from a file has no other
            return
        _, timeline, step = self._sampler.snapshot()
        current, restored = timeline.at(step).epoch, self._sampler.cursor.restored
        begun = any(timeline.runs(timeline.first_step(current), step))
        if restored and begun and epoch > current:
            raise UsageError(
                f"The loader resumed within epoch {current}, and set_epoch({epoch}) would drop the "
                "rest of it. Count epochs from loader.epoch. To leave steps out, call seek()."
            )
        if epoch > current or (epoch < current and not restored):
            self._sampler.cursor.move(self._sampler.config, epoch, in_epochs=True)
        self._sampler.empty_pass = epoch != self.epoch

    def seek(self, step: int) -> None:
        """Make `step` the next one, without reading what lies between."""
        self._sampler.cursor.move(self._sampler.config, integer("step", step, 0))
        self._sampler.empty_pass = False

    def skip(self, start: int, stop: int | None = None) -> None:
        """Leave out one step, or those from `start` up to `stop`. Later steps keep their numbers.

        The skip is part of the state, and also holds in a state that is loaded afterwards.
        """
        start = integer("start", start, 0)
        stop = start + 1 if stop is None else integer("stop", stop, start + 1)
        self._sampler.cursor.skip(self._sampler.config, range(start, stop))

    def state_dict(self) -> Json:
        """Return the cursor as a flat dict of ints and strings, the same on every rank."""
        return state.dump(self._sampler.cursor.to_save(self._sampler.config))

    def load_state_dict(self, state_dict: Mapping[str, object], strict: bool = True) -> None:
        """Go on from a saved state, under any world size, batch size and worker count.

        Other data, another seed or another shuffle is refused if `strict`.
        """
        sampler, dataset = self._sampler, self.dataset
        saved, timeline, step = run = state.load(state_dict)
        sources, declared = sampler.sources, sampler.declared
        if sources.plan:
            dataset = sources.plan.continued(dataset, run)
            sources = sources_of(dataset)
            declared = replace(declared, **_stream_fields(sources, declared.window))
            run, differences = replanned(declared, cast(RunPlan, sources.plan).timeline, run)
            differences = differences or checks.removed_but_back(saved, declared, sources)
            differences = differences or problems_of_new(saved, run, sources)
        else:
            place = timeline.at(step)
            stream, differences = resumed(
                declared, saved, place, sources.allow_change, sources.by_size
            )
            run = run._replace(stream=stream)
            if "" not in sources.sizes and not differences:
                differences = problems_of_new(saved, run, sources)
        if differences:
            problem = f"This state belongs to another run: {'; '.join(differences)}."
            if strict:
                raise StateError(f"{problem} To keep its position anyway, pass strict=False.")
            warnings.warn(f"{problem} Samples may repeat or be missed.", stacklevel=2)
        if dataset is not self.dataset:
            self._use_dataset(dataset)
            sampler.dataset, sampler.sources, sampler.declared = dataset, sources, declared
            sampler.num_samples = sources.epoch_size
        sampler.cursor.restore(run)
        sampler.empty_pass = False

    def _use_dataset(self, dataset: Batched) -> None:
        """Make batches of another dataset from now on, which only a loader can."""
        raise StateError("This state holds a run's shares. Load it with the loader's own method.")

    def trace(
        self, step: int, *, accumulation: int | None = None, world_size: int | None = None
    ) -> list[Json]:
        """Describe each sample of a step, on all ranks: its store, row, origins and text.

        With `accumulation`, `step` counts optimizer steps of that many batches. A state holds no
        ranks, so give the `world_size` of that time if it was another.
        """
        sampler = self._sampler
        stream, timeline, _ = run = sampler.snapshot()
        ranks = sampler.world_size if world_size is None else integer("world_size", world_size, 1)
        size = None if accumulation is None else integer("accumulation", accumulation, 1)
        steps = timeline.update_steps(integer("step", step), size)
        if sampler.sources.plan and timeline.at(steps[0]).epoch:
            raise UsageError(f"The run has {len(sampler):,} steps, and step {step:,} is past them.")
        samples = tracing.samples_of(stream, timeline, sampler.sources.views, steps, ranks)
        assignment = sampler.assignment(run, ranks)
        if assignment:
            rank_at = ChainMap(*map(assignment.ranks, steps))
            samples = [sample | {"rank": rank_at[sample["position"]]} for sample in samples]
        for sample in samples if sampler.sources.plan else ():
            sample["source"] = sampler.sources.part_of(sample["source"])[0]
        return samples

    def seen(self) -> Seen:
        """Return the documents of which the run has given any token, on any rank, by the cursor.

        Skipped steps do not count. `documents.difference(loader.seen())` are those to go on with.
        """
        return seen_by(self._sampler.snapshot(), self._sampler.sources.views)

    def progress(self, step: int | None = None) -> dict[str, dict[str, float]]:
        """Return what each source has given so far, or will have given before `step`.

        That is its `samples`, their `share`, its `passes` and, where its store counts them, an
        estimate of its `tokens`: the samples times their mean length. If all have that, each has
        its `token_share` too. The cursor does not move.
        """
        stream, timeline, current = self._sampler.snapshot()
        step = current if step is None else timeline.reachable(integer("step", step, 0))
        position = timeline.at(step).start
        sources, report = self._sampler.sources, dict[str, dict[str, float]]()
        for name, count in stream.draws_at(position).items():
            source, share = sources.part_of(name)
            entry = {"samples": count, "share": count / max(position, 1)}
            entry["passes"] = count / stream.sources[name].size * share
            view = view_of(stream, name, sources.views)
            if view and view.mean_tokens:
                entry["tokens"] = round(count * view.mean_tokens)
            report[source] = {key: report.get(source, {}).get(key, 0) + entry[key] for key in entry}
        if all("tokens" in entry for entry in report.values()):
            total = sum(entry["tokens"] for entry in report.values())
            for entry in report.values():
                entry["token_share"] = entry["tokens"] / max(total, 1)
        return report


class Sampler(Steering, Ranks):
    """Yields one rank's lists of indices into anything with a `len()`, and resumes exactly.

    Give `batch_size` (per rank) or `global_batch_size`. An epoch is `num_samples` samples, by
    default the dataset's size. `rank` and `world_size` are the data-parallel ones; they default
    to the process group's, else to the variables RANK and WORLD_SIZE. `shuffle_window=K` takes
    shards in shuffled order and shuffles the samples of K shards at a time. `group_by_length`
    puts documents of like length in one batch. `permute_batch` shuffles each global batch before
    the ranks share it, so that each rank sees every source of a mixture.

    `balance` shares each global batch so that the ranks have equal work, by its samples' lengths.
    `machines=M` says that the ranks lie on M machines, in order. Each then takes the samples of
    its own shards of a shuffle window, and downloads only those. Neither changes a global batch
    or the state.
    """

    _pad_last = False  # fill an epoch's short last batch with rows that have no targets

    def __init__(
        self,
        dataset: MapDataset,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        num_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle_window: int | None = None,
        group_by_length: bool = False,
        permute_batch: bool = False,
        balance: bool = False,
        machines: int | None = None,
    ) -> None:
        super().__init__(batch_size, global_batch_size, rank, world_size)
        self.dataset, self._sampler = dataset, self
        self.sources = sources = sources_of(dataset)
        total = sources.epoch_size
        fixed = batch_size, global_batch_size, num_samples, drop_last, group_by_length
        if sources.plan and any(fixed):
            raise UsageError(
                "A run's file fixes its batches and its length. Leave batch_size, "
                "global_batch_size, num_samples, drop_last and group_by_length out."
            )
        if sources.plan:
            shuffle, seed, shuffle_window = sources.plan.order(shuffle, seed, shuffle_window)
        if not total:
            raise UsageError("The dataset is empty, so there is nothing to load.")
        self.shuffle, self.seed = bool(shuffle), integer("seed", seed)
        self.drop_last = bool(drop_last)
        self.num_samples = total if num_samples is None else integer("num_samples", num_samples, 1)
        window = 0 if shuffle_window is None else integer("shuffle_window", shuffle_window, 1)
        checks.check_order(sources, self.shuffle, window, group_by_length)
        self.balance = bool(balance)
        self._limit: Limit | None = None  # of the last pass, for `trace`
        self.machines = 1 if machines is None else integer("machines", machines, 1)
        checks.check_machines(self.machines, world_size, window)
        spec = spec_of(dataset)
        if balance and not (spec and spec.has_lengths):
            raise UsageError("balance needs lengths, which only h5store's datasets of tokens know.")
        self.declared = Stream(
            self.seed,
            self.shuffle,
            window,
            length_groups=LengthGroups.of(self._batch_config()) if group_by_length else None,
            permute_batch=bool(permute_batch),
            **_stream_fields(sources, window),
        )
        checks.check_removals(sources, self.declared)
        # Then the first epoch will be read whole, so a limit that it passes can be said at once.
        self._length_known = num_samples is not None or sources.planned_epoch is not None
        if self._length_known and not sources.allow_change:
            checks.check_limits(sources, self.declared, self.num_samples)
        checks.warn_of_many_passes(sources, self.declared, self.num_samples)
        self.empty_pass = False  # `set_epoch` has named an epoch that is over
        self.cursor = Cursor(self.declared, self.config)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and "cursor" in self.__dict__:
            raise UsageError(f"{name} is part of the order, so it cannot be set afterwards.")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """The batches in a whole epoch, wherever the cursor is."""
        plan = self.sources.plan
        return plan.stages[-1].steps.stop if plan else self._batch_config().steps(self.num_samples)

    def __iter__(self) -> Iterator[list[int]]:
        for plan, blocks in self.plans():
            yield from plan.committed(one for block in blocks for one in requests_of(block))

    @property
    def global_batch_size(self) -> int:
        plan = self.sources.plan
        return plan.stage_at(self.step).batch_size if plan else super().global_batch_size

    @property
    def config(self) -> Config:
        return self.sources.plan.timeline if self.sources.plan else self._batch_config()

    def _batch_config(self) -> BatchConfig:
        config = BatchConfig(self.global_batch_size, self.num_samples, self.drop_last)
        most = max(config.batch_size, config.epoch_size)
        if most > LAST:
            raise UsageError(f"A batch or an epoch has at most {LAST:,} samples, not {most:,}.")
        if min(config.batch_size, config.epoch_size) > _LARGEST_BATCH:
            raise UsageError(
                f"A global batch has at most {_LARGEST_BATCH:,} samples, not {config.batch_size:,}."
            )
        if not config.steps(config.epoch_size):
            raise UsageError(
                f"An epoch has {config.epoch_size:,} samples, fewer than one global batch of "
                f"{config.batch_size:,}, and drop_last would drop them all. Use a smaller batch, "
                "a larger num_samples, or drop_last=False."
            )
        return config

    def snapshot(self) -> state.Snapshot:
        """Return where the run stands, under today's batch size and ranks."""
        return self.cursor.current(self.config)

    def plans(
        self, limit: Limit | None = None
    ) -> Iterator[tuple[EpochPlan, Iterator[SampleBlock]]]:
        """Yield the rest of the epoch with this rank's samples, and again after each move."""
        empty, self.empty_pass, epoch, self._limit = self.empty_pass, False, self.epoch, limit
        empty |= bool(epoch and self.sources.plan)  # a run from a file has one epoch
        while not empty and (plan := self.cursor.plan(self.config, epoch)):
            runs = checks.within_limits(self.sources, plan, self._length_known)
            yield plan, self._own_sharding(plan, limit).blocks(runs)

    def next_block(self) -> SampleBlock:
        """Return this rank's samples of the next step, without moving the cursor."""
        run = self.snapshot()
        return next(self._own_sharding(run, None).blocks([range(run.step, run.step + 1)]))

    def assignment(self, run: EpochPlan | state.Snapshot, world_size: int) -> Assignment | None:
        """Return how the last pass shared out each step, unless it gave the ranks slices."""
        sharding = self._sharding(run, 0, world_size, self._limit)
        return sharding if isinstance(sharding, Assignment) else None

    def _own_sharding(self, run: EpochPlan | state.Snapshot, limit: Limit | None) -> Sharding:
        plan = self.sources.plan
        sizes = [stage.batch_size for stage in plan.stages] if plan else [self.global_batch_size]
        for size in sizes if not limit else ():
            self.per_rank(size)  # refuses what does not divide, before the run's first batch
        return self._sharding(run, self.rank, self.world_size, limit)

    def _sharding(
        self, run: EpochPlan | state.Snapshot, rank: int, world_size: int, limit: Limit | None
    ) -> Sharding:
        sources, spec = self.sources, spec_of(self.dataset)
        shared = run.stream, run.timeline, sources.firsts, sources.views, rank, world_size
        if not (limit or self.balance or self.machines > 1):
            return Sharding(*shared, self._pad_last)
        checks.check_machines(self.machines, world_size, run.stream.window)
        pipelines = limit.pipelines if limit else spec.pipelines if spec and self.balance else None
        return Assignment(*shared, pipelines=pipelines, machines=self.machines, limit=limit)


def _stream_fields(sources: Sources, window: int) -> dict[str, Any]:
    """Return the fields of a `Stream` that follow from the dataset."""
    described, views = {}, sources.views
    for name, size in sources.sizes.items():
        view = views.get(name)
        described[name] = Source(
            sources.fingerprints[name],
            size,
            salt=name,
            recipe=view.recipe if view else None,
            shards=digest(view.shard_rows().tolist()) if view and window else "",
        )
    calls = {name: tuple(removals(view.store)) for name, view in views.items()}
    return {
        "sources": described,
        "stages": staged(sources.schedule),
        "without": {name: own for name, own in calls.items() if own},
        "removed": removed_from(views.values()),
    }
