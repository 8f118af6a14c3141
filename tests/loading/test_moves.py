"""The cursor under restarts, threads and careless settings."""

import copy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from made import numbers

import h5store
from h5store.loaders import Mixture, RestartableDataLoader, ResumableSampler
from h5store.order.timeline import Timeline


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize("skip_first", [False, True])
def test_a_skip_that_is_called_again_at_another_batch_size_leaves_out_nothing_more(skip_first):
    seen, state = [], None
    for size, steps in [(2, 4), (4, 2), (2, 2), (4, 99)]:
        sampler = ResumableSampler(range(60), size)
        if skip_first:
            sampler.skip(10)
        if state:
            sampler.load_state_dict(state)
        if not skip_first:
            sampler.skip(10)
        seen += flat(batch for _, batch in zip(range(steps), sampler, strict=False))
        state = sampler.state_dict()
    assert sorted(set(range(60)) - set(seen)) == [20, 21]


def test_a_new_skip_after_a_change_of_batch_size_counts_at_the_new_size():
    first = ResumableSampler(range(40), 2)
    first.skip(10)
    seen = flat(batch for _, batch in zip(range(4), first, strict=False))
    second = ResumableSampler(range(40), 4)
    second.load_state_dict(first.state_dict())
    second.skip(10)
    second.skip(9)
    assert sorted(set(range(40)) - {*seen, *flat(second)}) == [20, 21, 22, 23, 28, 29, 30, 31]


class Slow:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(0.0002)
        return index


def test_threads_that_share_a_loader_get_each_sample_once():
    loader = RestartableDataLoader(Slow(), 2, collate_fn=list)
    passes = [iter(loader) for _ in range(3)]
    firsts = [next(one) for one in passes]
    with ThreadPoolExecutor(3) as pool:
        rest = flat(pool.map(list, passes))
    assert sorted(flat(firsts + rest)) == list(range(120))


@pytest.mark.parametrize("move", ["seek", "load_state_dict"])
def test_a_move_from_another_thread_during_a_read_holds(move):
    other = ResumableSampler(range(20), 2)
    other.seek(7)
    argument = 7 if move == "seek" else other.state_dict()

    def collate(samples):
        if samples == [2, 3]:
            thread = threading.Thread(target=getattr(loader, move), args=[argument])
            thread.start()
            thread.join()
        return samples

    loader = RestartableDataLoader(range(20), 2, collate_fn=collate)
    assert flat(loader) == [0, 1, 14, 15, 16, 17, 18, 19]


@pytest.mark.parametrize("name", ["global_batch_size", "seed", "shuffle", "world_size"])
def test_a_setting_that_would_be_ignored_cannot_be_set(name):
    loader = RestartableDataLoader(range(20), global_batch_size=4)
    with pytest.raises(h5store.UsageError, match="new loader"):
        setattr(loader, name, 8)
    with pytest.raises((h5store.UsageError, AttributeError)):
        setattr(loader.batch_sampler, name, 8)


def test_the_work_of_seeks_and_skips_grows_with_their_number(monkeypatch):
    calls, at = [], Timeline.at
    monkeypatch.setattr(Timeline, "at", lambda self, step: calls.append(step) or at(self, step))
    sampler = ResumableSampler(range(10**6), 2)
    for number in range(300):
        sampler.seek(10 * number)
        sampler.skip(10 * number)
    assert sampler.step == 2991
    assert len(calls) < 300 * 10


def test_permute_batch_lets_every_rank_meet_every_source(tmp_path):
    stores = {"a": numbers(tmp_path / "a", 1200), "b": numbers(tmp_path / "b", 400, start=5000)}
    mixture = Mixture(stores, {"a": 0.75, "b": 0.25})

    def by_rank(**options):
        loaders = [
            RestartableDataLoader(mixture, 1, rank=r, world_size=8, **options) for r in range(8)
        ]
        return loaders, [[batch["value"].item() for batch in loader] for loader in loaders]

    _, plain = by_rank()
    loaders, permuted = by_rank(permute_batch=True)
    steps = [[sorted(step) for step in zip(*ranks, strict=True)] for ranks in (plain, permuted)]
    assert steps[0] == steps[1]
    assert all(30 < sum(value >= 5000 for value in rank) < 70 for rank in permuted)
    traced = h5store.trace(loaders[0].state_dict(), list(stores.values()), 9, world_size=8)
    values = {one["rank"]: one["row"] + 5000 * (one["source"] == "b") for one in traced}
    assert values == {rank: permuted[rank][9] for rank in range(8)}
    assert copy.deepcopy(loaders[0]).step == 200


TRAINER = """
import sys, time
from h5store.loaders import RestartableDataLoader
if __name__ == "__main__":
    loader = RestartableDataLoader(range(99), num_workers=1, multiprocessing_context="forkserver")
    batches = iter(loader)
    next(batches)
    print("training", flush=True)
    time.sleep(200)
"""


def test_forkserver_workers_end_when_the_trainer_is_killed(tmp_path):
    (tmp_path / "trainer.py").write_text(TRAINER)
    with subprocess.Popen(
        [sys.executable, "trainer.py"], cwd=tmp_path, stdout=subprocess.PIPE
    ) as trainer:
        assert trainer.stdout.readline() == b"training\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()

    def alive():
        return [one for one in family if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 30
    while alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    left = alive()
    for process in left:
        process.kill()
    assert len(family) >= 2 and left == []
