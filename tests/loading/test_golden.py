"""Checkpoints and split files depend on these values. If one changes, the code is wrong."""

import json
from pathlib import Path

import pytest
import slow_order as slow
from made import numbers

from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, ResumableSampler, Split

DATA = Path(__file__).parents[1] / "data"


def at(dataset, positions, **order):
    loader = RestartableDataLoader(dataset, shuffle=True, collate_fn=list, **order)
    return [loader.seek(position) or loader.peek()[0] for position in positions]


@pytest.mark.parametrize(
    ("size", "seed", "positions", "golden"),
    [
        (10, 0, range(20), [1, 7, 6, 2, 8, 9, 0, 3, 5, 4, 8, 7, 3, 9, 5, 6, 2, 1, 4, 0]),
        (100_000, 7, [0, 1, 2, 99_999, 100_000], [58231, 49874, 88954, 59883, 43004]),
        (10**10, -1, [0, 1, 9 * 10**9, 10**15], [1181074674, 3700193303, 2495560709, 3613205406]),
    ],
)
def test_plain_order(size, seed, positions, golden):
    assert at(range(size), positions, seed=seed) == golden
    assert [slow.index(position, size, seed) for position in positions] == golden


def test_windowed_order(tmp_path):
    golden = [[6, 8, 10, 9, 7, 0, 4, 2, 5, 1, 3], [10, 3, 4, 5, 9, 2, 8, 1, 6, 7, 0]]
    dataset = HDF5Dataset(numbers(tmp_path / "s", 11, shard_rows=3))
    sampler = ResumableSampler(dataset, 11, shuffle=True, seed=1, shuffle_window=2)
    assert [*sampler, *sampler] == golden
    assert [slow.windowed_pass(number, [3, 3, 3, 2], 2, 1) for number in (0, 1)] == golden


def test_mixture_order():
    names = ["web", "code", "web", "chat", "web", "web", "code", "web", "code", "web"]
    golden = list(zip(names, [1963, 0, 449, 0, 1897, 1066, 6, 1638, 5, 1195], strict=True))
    weights, sizes = {"web": 0.6, "code": 0.3, "chat": 0.1}, {"web": 2000, "code": 7, "chat": 3}
    sources = {name: [(name, i) for i in range(size)] for name, size in sizes.items()}
    assert at(Mixture(sources, weights), range(10), seed=3) == golden
    draws = [slow.source(position, weights) for position in range(10)]
    assert [(name, slow.index(draw, sizes[name], 3, name)) for name, draw in draws] == golden


def test_split_and_its_file_of_version_1(tmp_path):
    golden = {"train": [1, 2, 3, 7, 10, 11], "val": [6, 8, 9], "test": [0, 4, 5]}
    ratios = {"train": 0.5, "val": 0.25, "test": 0.25}
    dataset = HDF5Dataset(numbers(tmp_path / "s", 12))
    loaded = Split.load(DATA / "split-v1.yaml", dataset)
    assert {name: loaded.indices(name).tolist() for name in loaded} == golden
    assert slow.split(12, ratios, 0) == golden
    dataset.split(ratios).save(tmp_path / "split.yaml")
    assert (tmp_path / "split.yaml").read_text() == (DATA / "split-v1.yaml").read_text()


def test_subsample_and_its_fingerprint(tmp_path):
    golden, salt = [18, 37, 139, 270, 424, 691], "subsample of 1000"
    dataset = HDF5Dataset(numbers(tmp_path / "s", 1000))
    view = dataset.subsample(6, seed=5)
    assert [int(sample["value"]) for sample in view] == golden == slow.sampled(1000, 6, 5, salt)
    operation = ["sampled", 1000, 6, 5, salt, False]
    assert view.fingerprint == slow.digest(operation, [dataset.fingerprint])


def eventful(folder, weights, **order):
    a = HDF5Dataset(numbers(folder / "a", 40, shard_rows=8))
    b = HDF5Dataset(numbers(folder / "b", 9, start=100))
    sources = {"a": a.split({"x": 0.9, "y": 0.1})["x"], "b": b[1:] + b.select([0])}
    mixture = Mixture(sources, weights, schedule={60: {"b": 1}}, allow_change=True)
    return RestartableDataLoader(mixture, shuffle=True, seed=2, shuffle_window=2, **order)


def test_a_state_of_version_1_with_every_kind_of_history(tmp_path):
    saved = json.loads((DATA / "mixture-state-v1.json").read_text())
    first = eventful(tmp_path / "1", {"a": 1, "b": 1}, batch_size=4)
    first.seek(3)
    second = eventful(tmp_path / "2", {"a": 3, "b": 1}, batch_size=6, drop_last=True)
    second.load_state_dict(first.state_dict())
    second.skip(5, 7)
    next(iter(second))
    assert second.state_dict() == saved
    assert saved["checksum"] == slow.digest({k: v for k, v in saved.items() if k != "checksum"})
    third = eventful(tmp_path / "3", {"a": 3, "b": 1}, batch_size=6, drop_last=True)
    third.load_state_dict(saved)
    assert [batch["value"].tolist() for batch in third] == [
        [1, 4, 20, 104, 3, 7],
        [37, 101, 29, 28, 25, 104],
    ]
