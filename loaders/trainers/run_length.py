"""Find out at the start whether a mixture's `max_epochs` would end a run."""

import math

from h5store.loading.loader import ResumableLoader
from h5store.loading.sampler import check_run_length, snapshot_of
from h5store.loading.spec import sources_of


def check_updates(loader: ResumableLoader, updates: int, accumulation: int) -> None:
    """Raise if the data will not last for so many more optimizer steps."""
    sampler = loader.batch_sampler
    if updates > 0 and sources_of(sampler.dataset).limits:
        check_run_length(sampler, _last_step(loader, updates, accumulation))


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
