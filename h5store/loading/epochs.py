"""How many batches are left, for trainers that take every epoch to be `len(loader)` long.

A resume, a skip or another batch size makes it differ.
"""

import math

from h5store.loading.checks import check_limits
from h5store.loading.loader import ResumableLoader
from h5store.loading.sampler import snapshot_of
from h5store.loading.spec import sources_of


def batches_left(loader: ResumableLoader, epoch: int, first: int | None = None) -> int:
    """Count the batches of an epoch, or of its `first` steps, that are still to be handed out."""
    snapshot = snapshot_of(loader.batch_sampler)
    start, stop = snapshot.timeline.first_step(epoch), snapshot.timeline.first_step(epoch + 1)
    stop = stop if first is None else min(stop, start + first)
    return sum(map(len, snapshot.timeline.runs(max(start, snapshot.step), stop)))


def updates_left(loader: ResumableLoader, epochs: float, accumulation: int) -> int:
    """Count the optimizer steps until `epochs` are done. An epoch's end closes a short window."""
    whole, per_epoch = int(epochs), math.ceil(len(loader) / accumulation)
    part = (math.ceil(epochs * per_epoch) - whole * per_epoch) * accumulation
    counts = [batches_left(loader, epoch) for epoch in range(loader.epoch, whole)]
    return sum(math.ceil(n / accumulation) for n in [*counts, batches_left(loader, whole, part)])


def epochs_done(loader: ResumableLoader) -> float:
    timeline, epoch = snapshot_of(loader.batch_sampler).timeline, loader.epoch
    start, stop = timeline.first_step(epoch), timeline.first_step(epoch + 1)
    return epoch + (loader.step - start) / (stop - start)


def check_updates(loader: ResumableLoader, updates: int, accumulation: int) -> None:
    """Raise if `max_epochs` would not let the data last for so many more optimizer steps."""
    sampler = loader.batch_sampler
    if updates > 0 and sources_of(sampler.dataset).limits:
        stream, timeline, _ = snapshot_of(sampler)
        end = timeline.at(_last_step(loader, updates, accumulation)).stop
        check_limits(sources_of(sampler.dataset), stream, end)


def _last_step(loader: ResumableLoader, updates: int, accumulation: int) -> int:
    """Skips shorten an epoch, and its end closes a short accumulation window."""
    _, timeline, start = snapshot_of(loader.batch_sampler)
    epoch = loader.epoch
    while True:
        stop = timeline.first_step(epoch + 1)
        runs = list(timeline.runs(start, stop))
        batches = sum(map(len, runs))
        in_epoch = math.ceil(batches / accumulation)
        if updates <= in_epoch:
            return _step_at(runs, min(batches, updates * accumulation) - 1)
        updates, start, epoch = updates - in_epoch, stop, epoch + 1


def _step_at(runs: list[range], number: int) -> int:
    for run in runs[:-1]:
        if number < len(run):
            return run[number]
        number -= len(run)
    return runs[-1][number]
