"""The cursor against a model that slices a list."""

import contextlib
import json
from dataclasses import dataclass
from functools import cache
from itertools import islice

import pytest
import slow_order as slow
from hypothesis import given, settings
from hypothesis import strategies as st
from made import numbers

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, ResumableSampler


@cache
def a_pass(number, size, seed):
    return [slow.index(number * size + offset, size, seed) for offset in range(size)]


@dataclass
class Model:
    size: int
    seed: int
    position: int = 0
    epoch: int = 0
    epoch_start: int = 0

    def roll(self, batch, num_samples, drop_last):
        end = max(self.epoch_start + num_samples, self.position)
        if end - self.position < (batch if drop_last else 1):
            self.position, self.epoch_start, self.epoch = end, end, self.epoch + 1

    def take(self, batch, num_samples, drop_last, world_size):
        """Return each rank's next batch."""
        stop = min(self.position + batch, self.epoch_start + num_samples)
        places = (divmod(position, self.size) for position in range(self.position, stop))
        samples = [a_pass(number, self.size, self.seed)[offset] for number, offset in places]
        self.position = stop
        self.roll(batch, num_samples, drop_last)
        left = iter(samples)
        return [
            list(islice(left, len(samples[rank::world_size]))) or [samples[rank % len(samples)]]
            for rank in range(world_size)
        ]


def endless(loader):
    while True:
        yield from loader


restarts = st.tuples(
    st.integers(1, 4),  # ranks
    st.integers(1, 3),  # batch size
    st.none() | st.integers(1, 30),  # num_samples
    st.booleans(),  # drop_last
    st.integers(1, 7),  # batches before the next restart
)


@settings(max_examples=200)
@given(st.integers(1, 25), st.integers(0, 3), st.lists(restarts, min_size=2, max_size=6))
def test_restarts_under_any_ranks_batch_and_epoch_size_go_on_where_they_were(size, seed, restarts):
    model, state, history = Model(size, seed), None, []
    for world_size, batch_size, num_samples, drop_last, count in restarts:
        batch, epoch_size = world_size * batch_size, num_samples or size
        pace = batch, epoch_size, drop_last and epoch_size >= batch
        order = {"shuffle": True, "seed": seed, "num_samples": num_samples, "drop_last": pace[2]}
        ranks = [
            ResumableSampler(range(size), batch_size, rank=rank, world_size=world_size, **order)
            for rank in range(world_size)
        ]
        for sampler in ranks if state else ():
            sampler.load_state_dict(state)
            assert sampler.state_dict() == state
        model.roll(*pace)
        streams = list(map(endless, ranks))
        for _ in range(count):
            assert (ranks[-1].step, ranks[-1].epoch) == (len(history), model.epoch)
            history.append(model.take(*pace, world_size))
            assert list(map(next, streams)) == history[-1]
        state = json.loads(json.dumps(ranks[0].state_dict()))
        assert all(sampler.state_dict() == state for sampler in ranks)
        assert state["position"] == model.position
    for step, batches in enumerate(history):
        traced = {sample["index"] for sample in ranks[0].trace(step)}
        assert traced == {index for batch in batches for index in batch}


actions = st.tuples(
    st.sampled_from(["next", "seek", "skip", "set_epoch", "restart"]),
    st.integers(0, 12),
    st.integers(1, 6),
    st.booleans(),
)


@settings(max_examples=200)
@given(st.lists(actions, max_size=12))
def test_any_state_that_a_run_saves_loads_and_goes_on_as_the_run_does(actions):
    order = {"batch_size": 3, "drop_last": False}
    sampler = ResumableSampler(range(10), shuffle=True, **order)
    for action, number, size, drop_last in actions:
        if action == "next":
            list(islice(endless(sampler), size))
        elif action == "skip":
            sampler.skip(number, number + size)
        elif action == "restart":
            state, order = sampler.state_dict(), {"batch_size": size, "drop_last": drop_last}
            sampler = ResumableSampler(range(10), shuffle=True, **order)
            sampler.load_state_dict(state)
        else:
            with contextlib.suppress(h5store.UsageError):  # set_epoch, just after a restart
                getattr(sampler, action)(number)
    twin = ResumableSampler(range(10), shuffle=True, **order)
    twin.load_state_dict(sampler.state_dict())
    assert (twin.step, twin.epoch) == (sampler.step, sampler.epoch)
    assert list(islice(endless(twin), 12)) == list(islice(endless(sampler), 12))


def train(loader, epochs, states):
    """Return (epoch, batch) pairs, and keep the state after each number of them."""
    seen = []
    states[0] = [loader.state_dict()]
    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            seen.append((epoch, batch["value"].tolist()))
            states[len(seen)] = [loader.state_dict()]
        assert states[len(seen)] == [loader.state_dict()]
    return seen


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_resume_at_every_step_twice_in_a_row_equals_the_unbroken_run(tmp_path, drop_last):
    dataset = HDF5Dataset(numbers(tmp_path / "s", 10, shard_rows=4))

    def loader(state=None, workers=0):
        made = RestartableDataLoader(dataset, 3, True, drop_last=drop_last, num_workers=workers)
        if state:
            made.load_state_dict(state)
        return made

    states = {}
    unbroken = train(loader(), 3, states)
    model = Model(10, 0)
    assert len(unbroken) == (9 if drop_last else 12)
    assert unbroken == [(model.epoch, *model.take(3, 10, drop_last, 1)) for _ in unbroken]
    for first, [state] in states.items():
        later = {}
        assert train(loader(state, workers=first % 3), 3, later) == unbroken[first:]
        for second, [again] in later.items():
            assert [again] == states[first + second]
            assert train(loader(again), 3, {}) == unbroken[first + second :]


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_one_ranks_state_gives_the_same_global_batches_on_any_ranks(tmp_path, world_size, window):
    dataset = HDF5Dataset(numbers(tmp_path / "s", 100, shard_rows=7))[4:]
    order = {"global_batch_size": 24, "shuffle": True, "shuffle_window": window}
    unbroken = list(islice(endless(ResumableSampler(dataset, **order)), 10))
    before = ResumableSampler(dataset, rank=0, world_size=4, **order)
    assert list(islice(endless(before), 5)) == [batch[:6] for batch in unbroken[:5]]
    streams = []
    for rank in range(world_size):
        sampler = ResumableSampler(dataset, rank=rank, world_size=world_size, **order)
        sampler.load_state_dict(before.state_dict())
        streams.append(endless(sampler))
    assert [[i for one in streams for i in next(one)] for _ in range(5)] == unbroken[5:]
