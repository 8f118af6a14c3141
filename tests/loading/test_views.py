"""Views against the same operations on a list, and the window shuffle through them."""

import functools
import operator
import tracemalloc
from itertools import groupby

import numpy as np
import pytest
import slow_order as slow
import torch
from hypothesis import given
from hypothesis import strategies as st
from made import numbers, store_of

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, ResumableSampler, Split


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Values 0 to 59 in shards of 10, and 100 to 119."""
    folder = tmp_path_factory.mktemp("views")
    return [numbers(folder / "a", 60, shard_rows=10), numbers(folder / "b", 20, 100, shard_rows=10)]


def values(dataset):
    return [int(sample["value"]) for sample in dataset]


def loaded(loader):
    return [value for batch in loader for value in batch["value"].tolist()]


@given(data=st.data())
def test_nested_views_equal_lists_and_are_traced_from_a_state_alone(stores, data):
    view, model = HDF5Dataset(stores[0]), list(range(60))
    kinds = st.sampled_from(["slice", "select", "subsample", "subset", "split", "add"])
    for kind in data.draw(st.lists(kinds, min_size=1, max_size=5)):
        size = len(model)
        if kind == "slice":
            cut = data.draw(st.slices(size))
            view, model = view[cut], model[cut]
        elif kind == "select":
            some = data.draw(st.lists(st.integers(-size, size - 1), max_size=30)) if size else []
            view, model = view.select(some), [model[i] for i in some]
        elif kind == "subsample":
            count = data.draw(st.integers(0, size + 2))
            some = slow.sampled(size, min(count, size), 4, f"subsample of {size}")
            view, model = view.subsample(count, seed=4), [model[i] for i in some]
        elif kind == "subset":
            view = view.subset("0.1-0.3, 0.7-1.0")
            model = model[size // 10 : size * 3 // 10] + model[size * 7 // 10 :]
        elif kind == "split":
            ratios = {"a": 0.2, "b": 0.7}
            view, model = (
                view.split(ratios)["b"],
                [model[i] for i in slow.split(size, ratios, 0)["b"]],
            )
        else:
            view, model = HDF5Dataset(stores[1])[5:] + view, [*range(105, 120), *model]
    assert values(view) == model
    if model:
        loader = RestartableDataLoader(view, len(model))
        assert loaded(loader) == model
        traced = h5store.trace(loader.state_dict(), stores, 0)
        assert [one["row"] + 100 * (one["store"] == stores[1].path) for one in traced] == model


def test_views_of_other_samples_have_other_fingerprints(stores):
    a, b = map(HDF5Dataset, stores)
    views = [a, a[1:], a[::-1], a + b, b + a, a.subset("0-0.5"), a.select([1, 2]), a.select([2, 1])]
    views += [b.select([1, 2]), a.select([1] * 300), a.select([1] * 299 + [2])]
    views += [a.subsample(5), a.subsample(5, seed=1), *a.split({"x": 0.5, "y": 0.5}).values()]
    assert len({view.fingerprint for view in views}) == len(views)
    assert a.subsample(60).fingerprint == a.subsample(10**30).fingerprint == a.fingerprint


def test_sums_of_any_length_are_the_same_as_a_list_of_stores(stores):
    a, b = map(HDF5Dataset, stores)
    same = [a + b + a, a + (b + a), HDF5Dataset(stores) + a, HDF5Dataset([*stores, stores[0]])]
    assert len({view.fingerprint for view in same}) == 1
    assert all(values(view) == [*range(60), *range(100, 120), *range(60)] for view in same)
    loader = RestartableDataLoader(functools.reduce(operator.add, [a[7:8]] * 300), 300)
    loader.load_state_dict(loader.state_dict())
    assert loaded(loader) == [7] * 300


def test_the_deepest_view_resumes_and_a_deeper_one_is_refused(stores):
    view = HDF5Dataset(stores)
    for _ in range(100):
        view = view[::-1]
    loader = RestartableDataLoader(view, 3)
    loader.load_state_dict(loader.state_dict())
    assert loaded([loader.peek()]) == [0, 1, 2]
    with pytest.raises(h5store.UsageError, match="100 deep"):
        view[1:]


def test_select_takes_any_sequence_of_integers(stores):
    dataset = HDF5Dataset(stores[0])
    for some in ((3, 1), np.array([3, 1], np.uint8), torch.tensor([3, 1]), iter([3, -59])):
        assert values(dataset.select(some)) == [3, 1]
    assert values(dataset.select(range(-2, 2))) == [58, 59, 0, 1]
    assert values(dataset[5 :: 10**30]) == [5]


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("select", [0, 60], "Index 60 is out of range for 60"),
        ("select", [-61], "-61"),
        ("select", range(70), "69"),
        ("select", [0.5], "0.5"),
        ("select", [True, False], "True"),
        ("select", [[1], [2, 3]], "flat list"),
        ("select", 5, "5"),
        ("subsample", -1, "-1"),
        ("subsample", 0.1, "0.1"),
        ("subset", "0-0.5,0.4-1", "'0.4-1' overlaps"),
        ("subset", "0.5-0.2", "0.5-0.2"),
        ("subset", "0-1.5", "0-1.5"),
        ("subset", "0-1e999999999", "1e999999999"),
        ("subset", "half", "half"),
        ("__getitem__", 60, "60"),
    ],
)
def test_bad_input_is_refused_by_value(stores, method, argument, message):
    with pytest.raises(h5store.UsageError, match=message):
        getattr(HDF5Dataset(stores[0]), method)(argument)


def test_unlike_datasets_are_not_added(stores, tmp_path):
    text = store_of(tmp_path / "s", ["abc"])
    for other in (HDF5Dataset(stores[0]), HDF5Dataset(text, "shifted")):
        with pytest.raises(h5store.UsageError):
            HDF5Dataset(text) + other


def test_a_split_of_ten_billion_samples_takes_little_memory():
    tracemalloc.start()
    try:
        train = Split(range(10**10), {"train": 0.98, "val": 0.01, "test": 0.01})["train"]
        batch = next(iter(RestartableDataLoader(train, 32, True)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(train) == 98 * 10**8 and len(set(batch.tolist())) == 32 and peak < 5e6


@pytest.mark.parametrize("window", [1, 2, 3, 100])
def test_a_window_finishes_its_shards_before_it_opens_others(stores, window):
    a, b = map(HDF5Dataset, stores)
    view = a[15:].split({"x": 0.7, "y": 0.3})["x"] + b
    loader = RestartableDataLoader(view, 4, True, shuffle_window=window)
    epochs = [loaded(loader) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    for epoch in epochs:
        assert sorted(epoch) == values(view)
        shards = [value // 10 for value in epoch]
        turn = {shard: place // window for place, shard in enumerate(dict.fromkeys(shards))}
        assert [one for one, _ in groupby(map(turn.get, shards))] == list(range(-(-7 // window)))


def test_a_window_needs_stored_order(stores):
    with pytest.raises(h5store.UsageError, match="stored order"):
        ResumableSampler(HDF5Dataset(stores[0]).select([2, 1]), shuffle=True, shuffle_window=2)
