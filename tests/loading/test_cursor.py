"""Each rule of the sampler and the loader's cursor."""

import copy
import json
import pickle
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from made import numbers, store_of
from torch.utils.data import DataLoader, Subset

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, ResumableSampler

EPOCH = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]


def loader_of(state=None, dataset=range(10), batch_size=3, **order):
    loader = RestartableDataLoader(dataset, batch_size, collate_fn=list, **order)
    if state:
        loader.load_state_dict(state)
    return loader


def state_at(step, **order):
    loader = loader_of(**order)
    loader.seek(step)
    return loader.state_dict()


def shuffled_epochs(count):
    loader = loader_of(shuffle=True)
    return [list(loader) for _ in range(count)]


def test_a_new_iter_goes_on_from_the_cursor_and_len_stays_a_whole_epoch():
    loader = loader_of()
    assert [next(iter(loader)), next(iter(loader))] == EPOCH[:2]
    assert len(loader) == 4 and list(loader) == EPOCH[2:] and list(loader) == EPOCH


def test_the_epoch_rolls_as_its_last_batch_is_handed_out():
    loader = loader_of()
    assert [loader.epoch for _ in islice(loader, len(loader))] == [0, 0, 0, 1]


def test_peek_gives_the_next_batch_and_moves_nothing():
    loader = loader_of(state_at(3), num_workers=1)
    assert loader.peek() == loader.peek() == [9]
    assert loader.state_dict() == state_at(3)


def test_the_cursor_is_read_at_the_first_next():
    loader = loader_of(shuffle=True)
    batches = iter(loader)
    loader.set_epoch(2)
    assert list(batches) == shuffled_epochs(3)[2]


def test_set_epoch_does_nothing_for_the_current_epoch_and_else_moves_to_its_start():
    epochs, loader = shuffled_epochs(4), loader_of(shuffle=True)
    next(iter(loader))
    loader.set_epoch(0)
    assert list(loader) == epochs[0][1:]
    for epoch in (3, 1, 1):
        loader.batch_sampler.sampler.set_epoch(epoch)
        assert list(loader) == epochs[epoch]


def test_after_a_restore_earlier_epochs_are_empty_until_the_first_batch():
    epochs, loader = shuffled_epochs(4), loader_of(state_at(9, shuffle=True), shuffle=True)
    passes = [loader.set_epoch(epoch) or list(loader) for epoch in (0, 1, 2, 3, 0)]
    assert passes == [[], [], epochs[2][1:], epochs[3], epochs[0]]


def test_a_later_epoch_just_after_a_restore_is_refused_if_it_drops_batches():
    loader_of(state_at(4)).set_epoch(2)
    loader = loader_of(state_at(5))
    with pytest.raises(h5store.UsageError, match="would drop the rest"):
        loader.set_epoch(2)
    assert loader.step == 5


def test_an_empty_pass_is_called_off_by_the_current_epoch():
    loader = loader_of(state_at(5))
    loader.set_epoch(0)
    loader.set_epoch(1)
    assert list(loader) == EPOCH[1:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_running_pass_follows_seek_skip_and_a_loaded_state(workers):
    loader = loader_of(batch_size=1, num_workers=workers)
    moves = {1: lambda: loader.seek(4), 4: lambda: loader.skip(5, 7)}
    moves[7] = lambda: loader.load_state_dict(state_at(3, batch_size=1))
    seen = []
    for [index] in loader:
        seen.append(index)
        moves.pop(index, list)()
    assert seen == [0, 1, 4, 7, 3, 4, 7, 8, 9]


def test_a_pass_ends_when_the_cursor_is_moved_to_another_epoch():
    loader = loader_of()
    assert [loader.seek(6) or batch for batch in loader] == EPOCH[:1]
    assert list(loader) == EPOCH[2:]


def test_skipped_steps_keep_their_numbers_and_stay_skipped_after_a_restart():
    loader = loader_of()
    loader.skip(1)
    loader.skip(3, 6)
    for one in (loader_of(loader.state_dict()), loader):
        assert len(one) == 4
        assert [(batch, one.step) for batch in one] == [(EPOCH[0], 2), (EPOCH[2], 6)]
        assert list(one) == EPOCH[2:]


def test_a_skip_holds_in_a_state_loaded_later_and_after_a_rollback():
    loader = loader_of(state_at(3))
    loader.skip(1)
    loader.seek(0)
    assert list(loader) == [EPOCH[0], *EPOCH[2:]]
    loader.load_state_dict(state_at(1))
    assert list(loader) == EPOCH[2:]


def test_another_batch_size_skips_every_batch_that_holds_a_skipped_sample():
    loader = loader_of()
    loader.skip(1)
    assert list(loader_of(loader.state_dict(), batch_size=2)) == [[0, 1], [6, 7], [8, 9]]


def test_a_wholly_skipped_epoch_is_an_empty_pass():
    loader = loader_of()
    loader.skip(4, 8)
    assert [loader.set_epoch(epoch) or list(loader) for epoch in range(3)] == [EPOCH, [], EPOCH]


def test_skipping_twice_changes_nothing_and_neighbouring_skips_merge():
    loader = loader_of()
    for step in range(1, 2000):
        loader.skip(step)
    again = loader_of(loader.state_dict())
    again.skip(5, 50)
    assert again.state_dict() == loader.state_dict()
    assert len(json.loads(again.state_dict()["history"])["skips"]) == 1


def test_moves_made_before_the_ranks_start_count_in_the_later_batch_size(monkeypatch):
    early = loader_of(dataset=range(40))
    early.set_epoch(1)
    early.seek(1)
    early.skip(2, 5)
    assert early.peek() == [3, 4, 5]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    late = loader_of(dataset=range(40))
    late.seek(1)
    late.skip(2, 5)
    assert list(early) == list(late) == [[6, 7, 8], [30, 31, 32], [36, 37]]
    assert early.state_dict() == late.state_dict()


def test_num_samples_carries_the_stream_across_epochs():
    loader = loader_of(batch_size=4, num_samples=8, drop_last=True)
    assert [*loader, *loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1], [2, 3, 4, 5]]


def test_a_short_last_batch_is_split_evenly_and_a_rank_with_none_repeats_one():
    def last(size):
        ranks = [loader_of(dataset=range(size), rank=rank, world_size=4) for rank in range(4)]
        return [list(loader)[-1] for loader in ranks]

    assert last(18) == [[12, 13], [14, 15], [16], [17]]
    assert last(14) == [[12], [13], [12], [13]]


@pytest.mark.parametrize("size", [1, 7, 64, 1001])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_all_ranks_yield_len_batches_that_cover_the_epoch(size, world_size):
    seen = []
    for rank in range(world_size):
        torch.manual_seed(rank)
        np.random.seed(rank)
        sampler = ResumableSampler(range(size), 2, shuffle=True, rank=rank, world_size=world_size)
        batches = list(sampler)
        assert len(batches) == len(sampler) and all(batches)
        seen += [index for batch in batches for index in batch]
    short = size % (2 * world_size)
    assert set(seen) == set(range(size))
    assert len(seen) == size + (max(0, world_size - short) if short else 0)


def test_replicas_of_one_data_parallel_rank_get_the_same_batches(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    found = []
    for process in range(8):
        monkeypatch.setenv("RANK", str(process))
        found.append(list(loader_of(dataset=range(12), rank=process // 4, world_size=2)))
    assert found == [[[0, 1, 2], [6, 7, 8]]] * 4 + [[[3, 4, 5], [9, 10, 11]]] * 4


def test_len_is_exact_for_packed_rows_before_any_are_read(tmp_path):
    lengths = np.random.default_rng(0).zipf(1.5, 10_000).clip(max=200)
    store = store_of(tmp_path / "s", ["x" * n for n in lengths], packing="best-fit", seq_len=256)
    for seed in range(5):
        loader = RestartableDataLoader(
            HDF5Dataset(store), 16, True, seed=seed, rank=2, world_size=3
        )
        assert [len(loader)] * 3 == [sum(1 for _ in loader) for _ in range(3)]


class Counted:
    """Ten billion samples, which note when they are read."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        self.read.append(index)
        return index


def test_a_resume_late_in_ten_billion_samples_reads_one_batch_in_little_memory():
    order = {"batch_size": 32, "shuffle": True, "rank": 5, "world_size": 1000}
    state, dataset = state_at(10**10 // 32_000 * 9 // 10, dataset=Counted(), **order), Counted()
    tracemalloc.start()
    try:
        batch = next(iter(loader_of(state, dataset, **order)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert dataset.read == batch and len(batch) == 32 and state["position"] == 9 * 10**9
    assert peak < 5e6 and len(json.dumps(state)) < 4096


def test_a_batch_size_far_above_the_dataset_gives_one_batch():
    assert list(loader_of(batch_size=10**15)) == [list(range(10))]


def test_a_sampler_works_in_a_stock_loader_and_as_batch_sampler(tmp_path):
    dataset = HDF5Dataset(numbers(tmp_path / "s", 10))
    expected = shuffled_epochs(1)[0]
    for kind, data, stand_in in [
        (DataLoader, dataset, dataset),
        (RestartableDataLoader, dataset, dataset),
        (RestartableDataLoader, dataset, range(10)),
        (RestartableDataLoader, Subset(dataset, range(10)), dataset),
    ]:
        sampler = ResumableSampler(stand_in, 3, shuffle=True)
        loader = kind(data, batch_sampler=sampler)
        assert isinstance(loader, DataLoader)
        assert [batch["value"].tolist() for batch in loader] == expected and sampler.epoch == 1
    with pytest.raises(h5store.UsageError, match="another dataset"):
        RestartableDataLoader(dataset[::-1], batch_sampler=ResumableSampler(dataset))


def test_a_copy_of_a_loader_has_its_own_cursor():
    loader = loader_of(num_workers=1, persistent_workers=True)
    next(iter(loader))
    loader.seek(2)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert list(twin) == EPOCH[2:] and loader.step == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, not 0"),
        ({"batch_size": 2.5}, "whole number, not 2.5"),
        ({"batch_size": 2, "global_batch_size": 2}, "not both"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"batch_size": 11, "drop_last": True}, "10 samples, fewer than one global batch of 11"),
        ({"num_samples": 0}, "num_samples"),
        ({"num_samples": 10**30}, "at most"),
        ({"seed": None}, "seed"),
        ({"shuffle_window": 2}, "needs shuffle=True"),
        ({"shuffle_window": 2, "shuffle": True}, "HDF5Dataset"),
        ({"dataset": []}, "empty"),
        ({"dataset": "data/web"}, "HDF5Dataset"),
        ({"dataset": iter([1])}, "len"),
        ({"sampler": range(10)}, "batch_sampler"),
        ({"batch_sampler": [[0]]}, "not a list"),
        ({"batch_sampler": ResumableSampler(range(9))}, "another dataset"),
        ({"batch_sampler": ResumableSampler(range(10)), "seed": 1}, "give seed to the sampler"),
        ({"in_order": False}, "in_order"),
        ({"num_workers": -1}, "num_workers"),
        ({"persistent_workers": True}, "persistent_workers"),
        ({"num_worker": 1}, "num_worker"),
        ({"trim_padding": True}, "trim_padding"),
        ({"device": "gpu"}, "device='gpu'"),
    ],
)
def test_bad_arguments_are_refused_at_construction(arguments, message):
    with pytest.raises(h5store.UsageError, match=message):
        RestartableDataLoader(**{"dataset": range(10)} | arguments)


@pytest.mark.parametrize("method", ["seek", "skip", "set_epoch", "trace"])
@pytest.mark.parametrize("number", [-1, 1.5, None, 10**30])
def test_a_bad_step_is_refused_and_moves_nothing(method, number):
    loader = loader_of()
    with pytest.raises(h5store.UsageError):
        getattr(loader, method)(number)
    assert loader.state_dict() == loader_of().state_dict()
