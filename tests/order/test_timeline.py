"""Steps, skips and optimizer steps under changing batch configs, against walking step by step."""

from itertools import accumulate, chain, groupby
from operator import itemgetter

from hypothesis import given
from hypothesis import strategies as st

from h5store.order.timeline import BatchConfig, Timeline

configs = st.builds(BatchConfig, st.integers(1, 5), st.integers(5, 12), st.booleans())
changes = st.lists(st.tuples(st.integers(0, 9), configs), max_size=4)
spans = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 25)), max_size=3)


def walked(config, changes, count):
    """Return each step's epoch and positions. `changes` has the step where each config begins."""
    steps, epoch, epoch_start, position = [], 0, 0, 0
    for step in range(count):
        for config in [config, *(new for at, new in changes if at == step)]:  # noqa: B020
            end = max(position, epoch_start + config.epoch_size)
            if end - position < (config.batch_size if config.drop_last else 1):
                epoch, epoch_start, position = epoch + 1, end, end
        stop = min(position + config.batch_size, epoch_start + config.epoch_size)
        steps.append((epoch, range(position, stop)))
        position = stop
    return steps


def built(first, later, skips, count):
    """Return a timeline, and the epoch and number of each step that a walk does not skip."""
    changes = list(zip(accumulate(n for n, _ in later), (new for _, new in later), strict=True))
    timeline = Timeline().with_config(0, first).without(range(a, a + n) for a, n in skips)
    for step, config in changes:
        timeline = timeline.with_config(step, config)
    plain = walked(first, [], 70)
    skipped = {p for a, n in skips for p in range(plain[a][1][0], plain[a + n - 1][1].stop)}
    steps = walked(first, changes, count)
    assert [
        (one.epoch, range(one.start, one.stop)) for one in map(timeline.at, range(count))
    ] == steps
    return timeline, [
        (epoch, n) for n, (epoch, some) in enumerate(steps) if skipped.isdisjoint(some)
    ]


@given(configs, changes, spans)
def test_exactly_the_steps_that_hold_a_skipped_position_are_left_out(first, later, skips):
    timeline, kept = built(first, later, skips, 400)
    assert [step for run in timeline.runs(0, 400) for step in run] == [step for _, step in kept]


@given(configs, changes, spans, st.integers(1, 4))
def test_optimizer_steps_take_the_batches_handed_out_and_close_with_the_epoch(
    first, later, skips, size
):
    timeline, kept = built(first, later, skips, 150)
    epochs = {}
    for epoch, step in kept:
        epochs.setdefault(epoch, []).append(step)
    whole = list(epochs.values())[:-1]
    expected = [steps[i : i + size] for steps in whole for i in range(0, len(steps), size)]
    assert [timeline.update_steps(update, size) for update in range(len(expected))] == expected


@given(configs, changes, spans, st.integers(1, 4), st.integers(0, 40))
def test_optimizer_steps_are_counted_from_a_cursor(first, later, skips, size, start):
    timeline, kept = built(first, later, skips, 150)
    ahead = [(epoch, step) for epoch, step in kept if step >= start]
    whole = [[step for _, step in steps] for _, steps in groupby(ahead, itemgetter(0))][:-1]
    expected = [steps[i : i + size] for steps in whole for i in range(0, len(steps), size)]
    windows = [timeline.window(update, size, start) for update in range(len(expected))]
    assert [list(chain(*runs)) for runs in windows] == expected


def test_a_far_optimizer_step_is_found_without_walking_there():
    timeline = Timeline().with_config(0, BatchConfig(1, 3, False)).without([range(3, 3 * 10**15)])
    assert timeline.update_steps(2, 2) == [3 * 10**15, 3 * 10**15 + 1]
    assert timeline.update_steps(2 * 10**15 + 1, 2) == [6 * 10**15 - 1]
