"""Worker processes: the same batches as without them, and clear errors when they fail."""

import multiprocessing
import os
import shutil
import signal
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from made import numbers, store_of
from torch.utils.data import TensorDataset, get_worker_info

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, evaluation_loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return HDF5Dataset(numbers(tmp_path_factory.mktemp("workers") / "s", 50, shard_rows=7))


@pytest.fixture
def workers():
    """Returns the living processes that this test started."""
    before = set(multiprocessing.active_children())
    return lambda: [one for one in multiprocessing.active_children() if one not in before]


def values(batches):
    return [batch["value"].tolist() for batch in batches]


def plain(batches):
    return [
        {name: (np.asarray(v).dtype, np.asarray(v).tolist()) for name, v in batch.items()}
        for batch in batches
    ]


@pytest.mark.parametrize(
    ("start", "count", "transformed"),
    [("fork", 4, False), ("fork", 4, True), ("spawn", 1, False), ("forkserver", 1, True)],
)
def test_workers_give_the_same_batches_after_the_parent_has_read(
    tmp_path, start, count, transformed
):
    texts = [f"text {number} " * (number % 5 + 1) for number in range(60)]
    rows = HDF5Dataset(store_of(tmp_path / "s", texts), with_index=True, isolate_documents=True)
    data = Mixture(
        {"a": rows.split({"x": 0.5, "y": 0.5}, by="sample")["y"], "b": rows[:9] + rows[-3:]}
    )
    data = data.with_transform(dict) if transformed else data
    data[0]
    options = {"num_workers": count, "multiprocessing_context": start}
    expected = plain(RestartableDataLoader(data, 2, True))
    assert plain(RestartableDataLoader(data, 2, True, **options)) == expected


@pytest.mark.parametrize("collate_fn", [None, torch.utils.data.default_collate])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(("count", "prefetch"), [(1, 1), (4, 8)])
def test_the_state_counts_delivered_batches_and_later_epochs_are_whole(
    dataset, workers, count, prefetch, persistent, collate_fn
):
    unbroken = RestartableDataLoader(dataset, 2, True)
    epochs = [values(unbroken) for _ in range(2)]
    options = {"num_workers": count, "prefetch_factor": prefetch, "collate_fn": collate_fn}
    loader = RestartableDataLoader(dataset, 2, True, persistent_workers=persistent, **options)
    assert values(islice(loader, 3)) == epochs[0][:3]
    state, kept = loader.state_dict(), set(workers())
    assert state["position"] == 6 and len(kept) == count * persistent
    assert values(islice(loader, 2)) == epochs[0][3:5]
    loader.load_state_dict(state)
    assert [values(loader), values(loader)] == [epochs[0][3:], epochs[1]]
    assert set(workers()) == kept
    del loader
    assert not workers()


def test_two_passes_at_once_do_not_take_each_others_batches(dataset):
    loader = evaluation_loader(dataset, 2, num_workers=1, persistent_workers=True)
    expected = values(loader)
    assert [values(pair) for pair in zip(loader, loader, strict=True)] == [[b, b] for b in expected]


@pytest.mark.parametrize("count", [0, 2])
def test_collate_fn_and_worker_init_fn_run_in_the_workers(dataset, monkeypatch, count):
    def start(number):
        os.environ["STARTED_AS"] = str(number)

    def collate(samples):
        return [int(sample["value"]) for sample in samples], os.environ["STARTED_AS"]

    monkeypatch.setenv("STARTED_AS", "parent")
    options = {"num_workers": count, "collate_fn": collate, "worker_init_fn": start}
    names = ["0", "1"] if count else ["parent"] * 2
    found = list(RestartableDataLoader(dataset[:4], 2, **options))
    assert found == [([0, 1], names[0]), ([2, 3], names[1])]


def test_workers_are_seeded_by_the_generator_or_by_rank_and_never_by_the_global_state(dataset):
    def seed(global_seed, **options):
        before = torch.manual_seed(global_seed).get_state()
        options |= {"num_workers": 1, "collate_fn": lambda _: get_worker_info().seed}
        [found] = RestartableDataLoader(dataset, 50, True, **options)
        list(RestartableDataLoader(dataset, 50, True))
        list(evaluation_loader(dataset, 50, num_workers=1))
        assert torch.equal(torch.get_rng_state(), before)
        return found

    assert seed(1) == seed(2) != seed(1, rank=1, world_size=2)
    drawn = torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(5))
    assert seed(1, generator=torch.Generator().manual_seed(5)) == drawn


def test_a_transforms_randomness_is_the_same_after_a_resume_with_workers(dataset):
    noisy = dataset.with_transform(lambda sample, rng: {"value": rng.integers(10**9)})
    unbroken = values(RestartableDataLoader(noisy, 10, True))
    loader = RestartableDataLoader(noisy, 5, True, rank=1, world_size=2, num_workers=2)
    loader.seek(3)
    assert values(loader) == [batch[5:] for batch in unbroken[3:]]


class Bulk:
    def __len__(self):
        return 5

    def __getitems__(self, indices):
        return indices


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("data", [range(5), np.arange(5), Bulk(), TensorDataset(torch.arange(5))])
def test_any_map_style_dataset_loads(data, count):
    loader = RestartableDataLoader(data, 2, num_workers=count)
    loader.seek(1)
    assert [np.array(batch[:]).ravel().tolist() for batch in map(numpy, loader)] == [[2, 3], [4]]


def numpy(batch):
    return batch[0].numpy() if isinstance(batch, list) else batch.numpy()


class Failing:
    """Does something on reaching sample 4, as long as a file is there."""

    def __init__(self, file, action):
        self.file, self.action = file, action
        file.touch()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 4 and self.file.exists():
            self.action()
        return index


@pytest.mark.parametrize("persistent", [False, True])
def test_an_error_in_a_worker_is_an_h5store_error_and_the_batch_comes_again(
    tmp_path, workers, persistent
):
    data = Failing(tmp_path / "broken", lambda: {}["no such column"])
    loader = RestartableDataLoader(data, 2, num_workers=2, persistent_workers=persistent)
    with pytest.raises(h5store.Error, match="no such column") as caught:
        list(loader)
    assert isinstance(caught.value.__cause__, KeyError)
    assert loader.step == 2 and not workers()
    data.file.unlink()
    assert [batch.tolist() for batch in loader] == [[4, 5], [6, 7]]
    del loader, caught
    assert not workers()


@pytest.mark.parametrize("count", [0, 2])
def test_a_damaged_record_stops_the_run_at_its_batch_with_one_line(tmp_path, workers, count):
    store = numbers(tmp_path / "s", 40, start=7_000_000)
    [shard] = Path(store.path).glob("*.h5")
    shard.write_bytes(shard.read_bytes().replace(np.int64(7_000_021).tobytes(), bytes(8)))
    loader = RestartableDataLoader(HDF5Dataset(store.path), 2, num_workers=count)
    with pytest.raises(h5store.StoreError, match="row 21") as caught:
        list(loader)
    assert "\n" not in str(caught.value) and loader.step == 10 and not workers()
    loader.skip(10)
    assert len(list(loader)) == 9


def test_a_worker_killed_while_the_caller_waits_is_an_h5store_error(tmp_path, workers):
    def die():
        wait_for((tmp_path / "waiting").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    loader = RestartableDataLoader(
        Failing(tmp_path / "broken", die), 2, num_workers=2, collate_fn=list
    )
    batches = iter(loader)
    assert list(islice(batches, 2)) == [[0, 1], [2, 3]]
    with pytest.raises(h5store.Error, match="Killed"):
        threading.Timer(0.2, (tmp_path / "waiting").touch).start()
        next(batches)
    assert loader.step == 2 and not workers()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_killed_during_a_training_step_is_an_h5store_error(dataset, workers, persistent):
    loader = RestartableDataLoader(dataset, 1, num_workers=2, persistent_workers=persistent)
    with pytest.raises(h5store.Error, match="Killed"):
        for _ in loader:
            os.kill(workers()[0].pid, signal.SIGKILL)
            wait_for(lambda: False)
    assert loader.step == 1 and not workers()
    assert values(loader) == [[value] for value in range(1, 50)]
    del loader
    assert not workers()


@pytest.mark.parametrize("persistent", [False, True])
def test_torchs_signal_handler_is_back_once_the_workers_have_ended(dataset, workers, persistent):
    loader = RestartableDataLoader(dataset, 25, num_workers=1, persistent_workers=persistent)
    for _ in loader:
        assert signal.getsignal(signal.SIGCHLD).__module__.startswith("h5store.")
    del loader
    os.kill(os.getpid(), signal.SIGCHLD)
    assert signal.getsignal(signal.SIGCHLD).__module__.startswith("torch.")


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def test_a_timeout_is_an_h5store_error(tmp_path, workers):
    data = Failing(tmp_path / "stuck", lambda: wait_for(lambda: False))
    loader = RestartableDataLoader(data, 8, num_workers=1, timeout=0.1)
    with pytest.raises(h5store.Error, match="timed out"):
        list(loader)
    assert loader.step == 0
    wait_for(lambda: not workers())


def test_batches_that_cannot_fit_in_shared_memory_are_warned_of(recwarn):
    if not os.path.isdir("/dev/shm"):
        pytest.skip("needs /dev/shm")

    def collate(_):  # as large as /dev/shm by its shape, and one byte in truth
        return {"nested": [torch.zeros(1, dtype=torch.uint8).expand(size)]}

    size = 1000
    list(RestartableDataLoader(range(1), num_workers=1, collate_fn=collate))
    assert not [warning for warning in recwarn if "bus error" in str(warning.message)]
    size = shutil.disk_usage("/dev/shm").total
    with pytest.warns(UserWarning, match="bus error"):
        list(RestartableDataLoader(range(1), num_workers=1, collate_fn=collate))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
@pytest.mark.parametrize(("count", "transformed"), [(0, False), (1, False), (1, True)])
def test_pin_memory_without_an_accelerator_warns_and_loads(dataset, count, transformed):
    data = dataset.with_transform(dict) if transformed else dataset
    with pytest.warns(UserWarning, match="no accelerator"):
        found = values(RestartableDataLoader(data, 50, num_workers=count, pin_memory=True))
    assert found == [list(range(50))]
