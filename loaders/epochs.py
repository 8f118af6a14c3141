"""How many batches are left, for trainers that take every epoch to be `len(loader)` long.

A resume, a skip or another batch size makes it differ.
"""

import math

from h5store.loaders.loader import RestartableDataLoader


def batches_left(loader: RestartableDataLoader, epoch: int, first: int | None = None) -> int:
    """Count the batches of an epoch, or of its `first` steps, that are still to be handed out."""
    cursor = loader.batch_sampler._current()
    start, stop = cursor.timeline.first_step(epoch), cursor.timeline.first_step(epoch + 1)
    stop = stop if first is None else min(stop, start + first)
    return sum(map(len, cursor.timeline.runs(max(start, cursor.step), stop)))


def updates_left(loader: RestartableDataLoader, epochs: float, accumulation: int) -> int:
    """Count the optimizer steps until `epochs` are done. An epoch's end closes a short window."""
    whole, per_epoch = int(epochs), math.ceil(len(loader) / accumulation)
    part = (math.ceil(epochs * per_epoch) - whole * per_epoch) * accumulation
    counts = [batches_left(loader, epoch) for epoch in range(loader.epoch, whole)]
    return sum(math.ceil(n / accumulation) for n in [*counts, batches_left(loader, whole, part)])


def epochs_done(loader: RestartableDataLoader) -> float:
    timeline, epoch = loader.batch_sampler._current().timeline, loader.epoch
    start, stop = timeline.first_step(epoch), timeline.first_step(epoch + 1)
    return epoch + (loader.step - start) / (stop - start)
