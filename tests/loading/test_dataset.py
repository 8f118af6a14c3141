import errno
import fcntl
import pickle
import warnings

import h5py
import numpy as np
import pytest
import torch
from made import jsonl, numbers, store_of
from torch.utils.data import DataLoader
from zoo import counting, folder_of

import h5store
from h5store import DataError, UsageError
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.modelzoo import export_store, import_store
from h5store.preprocess import prepare

TEXTS = [[f"{file}{line}" + "." * (7 * line % 23) for line in range(6)] for file in "abc"]


def values(dataset):
    return [int(dataset[i]["value"]) for i in range(len(dataset))]


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return numbers(tmp_path_factory.mktemp("numbers"), 20, start=100, shard_rows=6)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A concat store of several shards, which end in short rows."""
    folder = tmp_path_factory.mktemp("sharded")
    files = [jsonl(folder / f"{n}.jsonl", texts) for n, texts in enumerate(TEXTS)]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("h5store.preprocess.inputs.planner.MB", 100)  # the least size of a task
        store = prepare(files, folder / "s", tokenizer="bytes", seq_len=16, workers=1)
    assert store.info()["shards"] > 1
    return store


@pytest.mark.parametrize("style", ["hf", "shifted"])
@pytest.mark.parametrize("isolated", [False, True])
def test_a_stock_loader_gives_the_same_batches(sharded, style, isolated):
    dataset = HDF5Dataset(sharded, style, isolate_documents=isolated, with_index=True)
    stock = DataLoader(dataset, 4, collate_fn=dataset.collate if isolated else None)
    torch.testing.assert_close(list(stock), list(RestartableDataLoader(dataset, 4)))
    assert all(v.dtype == torch.int64 for v in dataset[0].values())


def test_a_dataset_that_has_read_goes_to_workers(counted):
    dataset = HDF5Dataset(counted)
    assert values(pickle.loads(pickle.dumps(dataset))) == values(dataset)
    batches = DataLoader(dataset, 5, num_workers=2)
    assert torch.cat([batch["value"] for batch in batches]).tolist() == list(range(100, 120))


def test_indices_count_from_either_end_and_stop_there(counted):
    dataset = HDF5Dataset(counted)
    assert [int(dataset[i]["value"]) for i in (-1, np.int64(2), torch.tensor(3))] == [119, 102, 103]
    assert len(list(dataset)) == 20
    for bad in (20, -21, 1.5):
        with pytest.raises(UsageError):
            dataset[bad]


@pytest.mark.parametrize("count", [100, 10_000])
@pytest.mark.parametrize("foreign", [False, True])
def test_unsorted_indices_with_repeats_come_in_the_order_asked(tmp_path, count, foreign):
    store = h5store.open(folder_of(tmp_path / "zoo", counting(50), shard_rows=20))
    dataset = HDF5Dataset(store if foreign else import_store(store, tmp_path / "native"))
    wanted = np.random.default_rng(0).integers(0, 50, count).tolist()
    [batch] = DataLoader(dataset, batch_sampler=[wanted])
    assert batch["input_ids"][:, 0].tolist() == wanted


def test_views_nest_and_index_names_the_stored_row(counted):
    dataset = HDF5Dataset(counted, with_index=True)
    view = dataset.subset("0.5-1.0").select([7, 0, 7, -1])[1:] + dataset[:2]
    assert values(view) == [110, 117, 119, 100, 101]
    assert [int(sample["index"]) for sample in dataset[::-7]] == [19, 12, 5]
    some = values(dataset.subsample(5, seed=1))
    assert some == sorted(set(some)) and len(some) == 5
    views = [dataset, view, dataset[1:], dataset.subsample(5, 1), dataset.subsample(5, 2)]
    assert len({one.fingerprint for one in views}) == 5
    with pytest.raises(UsageError, match="other styles"):
        dataset + HDF5Dataset(counted)


def test_transforms_run_in_order_on_a_new_dataset_and_its_views(counted):
    dataset = HDF5Dataset(counted)
    changed = dataset.with_transform(lambda s: s["value"] + 1).with_transform(lambda v: v * 2)
    assert next(iter(RestartableDataLoader(changed[3:], 2))).tolist() == [208, 210]
    assert dataset[0] == {"value": 100}


def test_a_transforms_rng_follows_the_seed_and_the_position_alone(counted):
    dataset = HDF5Dataset(counted).with_transform(lambda sample, rng: rng.random())

    def drawn(size, state=None, **options):
        loader = RestartableDataLoader(dataset, size, shuffle=True, **options)
        if state:
            loader.load_state_dict(state)
        return torch.cat([batch for _ in range(loader.epoch, 2) for batch in loader]).tolist()

    whole, stopped = drawn(5), RestartableDataLoader(dataset, 5, shuffle=True)
    assert len(set(whole + drawn(5, seed=1))) == 80
    next(iter(stopped))
    assert drawn(3, stopped.state_dict(), num_workers=2) == whole[5:]


def test_a_failing_transform_names_the_row(counted):
    dataset = HDF5Dataset(counted)[5:]
    with pytest.raises(DataError, match=r"row 7: .*KeyError"):
        dataset.with_transform(lambda sample: sample["other"])[2]
    with pytest.raises(UsageError, match="returned None"):
        dataset.with_transform(lambda sample: None)[0]


@pytest.mark.parametrize("seq_len", [1, 5, 16, 40, 1000])
def test_another_seq_len_keeps_tokens_document_starts_and_origins(sharded, seq_len):
    dataset = HDF5Dataset(sharded, seq_len=seq_len, isolate_documents=True)
    tokens = [
        (token, place == 0, (f"{file}.jsonl", line))
        for file, texts in enumerate(TEXTS)
        for line, text in enumerate(texts, 1)
        for place, token in enumerate([*text.encode(), 256])
    ]
    found, lengths = (
        [],
        [int(row["length"]) for row in map(dataset.store.__getitem__, range(len(dataset)))],
    )
    assert seq_len == 16 or set(lengths[:-1]) <= {seq_len}
    for i, length in enumerate(lengths):
        sample, expected = dataset[i], tokens[len(found) : len(found) + length]
        found += sample["input_ids"][:length].tolist()
        assert (sample["position_ids"][1:length] == 0).tolist() == [t[1] for t in expected[1:]]
        origins = [(file.rpartition("/")[2], line) for file, line in dataset.origin(i)]
        assert origins == list(dict.fromkeys(t[2] for t in expected))
    assert found == [t[0] for t in tokens]


def test_another_seq_len_needs_a_concat_store(tmp_path):
    with pytest.raises(UsageError, match="concat"):
        HDF5Dataset(store_of(tmp_path / "s", ["a"], packing="none"), seq_len=8)


def test_nothing_needs_a_file_lock_or_a_writable_store(tmp_path, monkeypatch):
    flock = fcntl.flock

    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    store_of(tmp_path / "s", ["some text"])
    export_store(tmp_path / "s", tmp_path / "zoo")
    import_store(tmp_path / "zoo", tmp_path / "back")
    for folder in (tmp_path / name for name in ("s", "zoo", "back")):
        [path] = folder.glob("*.h5")
        path.chmod(0o444)
        folder.chmod(0o555)
        with open(path, "rb") as file:  # now HDF5's own flock fails too
            flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            assert HDF5Dataset(folder)[0]["input_ids"][0] == ord("s")
        with h5py.File(path):
            assert HDF5Dataset(folder)[0]["input_ids"][0] == ord("s")
        folder.chmod(0o755)
