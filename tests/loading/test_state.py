"""What a state is, which runs it fits, and what becomes of a damaged one."""

import contextlib
import io
import json

import numpy as np
import pytest
import slow_order as slow
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made import numbers, store_of

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, ResumableSampler


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("state") / "s", ["some words " * 9] * 4)


def sampler_of(store, batch_size=4):
    rows = HDF5Dataset(store, seq_len=8)
    sources = {"a": rows.subsample(20)[::2] + rows.select([1, 2]), "b": rows.subset("0-0.5")}
    mixture = Mixture(sources, {"a": 1, "b": 2}, schedule={9: {"a": 1, "b": 1}})
    return ResumableSampler(mixture, batch_size, shuffle=True)


@pytest.fixture(scope="module")
def state(store):
    """One with stages, legs, a skip and every kind of recipe."""
    first, second = sampler_of(store), sampler_of(store, 3)
    first.seek(2)
    second.load_state_dict(first.state_dict())
    second.skip(4)
    return second.state_dict()


def signed(state, history=None, **changes):
    state = {k: v for k, v in state.items() if k != "checksum"} | changes
    if history is not None:
        state["history"] = history if isinstance(history, str) else json.dumps(history)
    return state | {"checksum": slow.digest(state)}


def test_a_state_is_flat_small_and_always_has_the_same_keys(state):
    fresh = ResumableSampler(range(10**10), np.int64(2), seed=np.uint8(3)).state_dict()
    assert list(state) == list(fresh)
    for one in (state, fresh):
        assert {type(value) for value in one.values()} == {int, str}
        assert len(text := json.dumps(one)) < 4096 and json.loads(text) == one
        torch.save(one, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == one


@pytest.mark.parametrize("count", [256, 257, 100_000])
def test_a_state_stays_small_whatever_is_selected(store, count):
    sampler = ResumableSampler(HDF5Dataset(store).select([20] * count))
    assert len(json.dumps(sampler.state_dict())) < 4096


def test_another_run_is_refused_with_every_difference_and_strict_false_keeps_the_position(tmp_path):
    old, new = (HDF5Dataset(numbers(tmp_path / str(size), size)) for size in (10, 12))
    saved = ResumableSampler(old, 2, shuffle=True, seed=1, shuffle_window=3)
    saved.seek(2)
    loader = RestartableDataLoader(new, 3, seed=2)
    fresh = loader.state_dict()
    with pytest.raises(h5store.StateError) as refusal:
        loader.load_state_dict(saved.state_dict())
    for part in [
        "seed was 1, and is now 2",
        "shuffle was True, and is now False",
        "shuffle_window was 3, and is now None",
        f"had 10 samples ({old.fingerprint}), and now has 12 samples ({new.fingerprint})",
    ]:
        assert part in str(refusal.value)
    assert loader.state_dict() == fresh
    with pytest.warns(UserWarning, match="seed was 1"):
        loader.load_state_dict(saved.state_dict(), strict=False)
    RestartableDataLoader(new, 3, seed=2).load_state_dict(loader.state_dict())
    assert [batch["value"].tolist() for batch in loader] == [[4, 5, 6], [7, 8, 9], [10, 11]]


def test_data_is_known_by_its_records_and_a_window_also_by_its_shards(tmp_path):
    def state_of(name, start=0, shard_rows=4, **order):
        dataset = HDF5Dataset(numbers(tmp_path / name, 10, start, shard_rows))
        return ResumableSampler(dataset, shuffle=True, **order).state_dict()

    dataset = HDF5Dataset(numbers(tmp_path / "here", 10, shard_rows=4))
    plain = ResumableSampler(dataset, shuffle=True)
    plain.load_state_dict(state_of("moved"))
    with pytest.raises(h5store.StateError, match="the dataset had"):
        plain.load_state_dict(state_of("other", start=1))
    with pytest.raises(h5store.StateError, match=r"other shards|the dataset had"):
        recut = state_of("recut", shard_rows=5, shuffle_window=1)
        ResumableSampler(dataset, shuffle=True, shuffle_window=1).load_state_dict(recut)


def test_another_librarys_dataset_is_known_by_its_size_and_any_fingerprint():
    class Named(list):
        fingerprint = "v2"

    saved = ResumableSampler([1, 2, 3]).state_dict()
    ResumableSampler([4, 5, 6]).load_state_dict(saved)
    for other in ([1, 2], Named([1, 2, 3])):
        with pytest.raises(h5store.StateError, match="had 3 samples"):
            ResumableSampler(other).load_state_dict(saved)


def test_a_damaged_edited_or_newer_state_is_refused(store, state):
    for damaged, message in [
        (None, "the dict from state_dict"),
        (json.dumps(state), "the dict from state_dict"),
        ({"loader": state}, "version is missing"),
        *(({k: v for k, v in state.items() if k != key}, f"{key} is missing") for key in state),
        (state | {"step": 3}, "call seek"),
        (state | {"history": state["history"][:-1]}, "checksum"),
        (state | {"step": torch.tensor(2)}, "step="),
        (state | {"seed": 10**5000}, "damaged"),
        (state | {"version": 4}, "Upgrade"),
        (state | {"order": "other"}, "Upgrade"),
        (signed(state, step=-1), "damaged"),
        (signed(state, step=10**30), "damaged"),
        (signed(state, position=0), "damaged"),
        (signed(state, shuffle=2), "damaged"),
        (signed(state, "[" * 100_000), "not a whole"),
        (signed(state, "\ud800"), "not a whole"),
        (signed(state, "{}"), "legs is missing"),
    ]:
        with pytest.raises(h5store.StateError, match=message):
            sampler_of(store).load_state_dict(damaged)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["legs"], []),
        (["legs", 0, 4, 0], 0),
        (["legs", 0, 3], 1),
        (["legs", 1, 0], -1),
        (["legs", 1, 4], [100, 5, True]),
        (["legs", 1, 4, 1], 10**30),
        (["skips"], [[5, 2]]),
        (["skips"], [[0, 10**30]]),
        (["stages"], []),
        (["stages", 0, "weights"], {}),
        (["stages", 0, "weights", "a"], float("nan")),
        (["stages", 0, "weights", "c"], 0.5),
        (["stages", 1, "position"], 0),
        (["stages", 1, "draws", "a"], -(10**30)),
        (["sources", "a", "size"], 0),
        (["shuffle_window"], -1),
    ],
)
def test_a_history_that_no_run_could_have_is_refused(store, state, path, value):
    with pytest.raises(h5store.StateError, match="damaged"):
        sampler_of(store).load_state_dict(edited(state, path, value), strict=False)


@pytest.mark.parametrize(
    "recipe",
    [
        lambda store: 7,
        lambda store: [],
        lambda store: ["join"],
        lambda store: store,  # of another size
        lambda store: ["join", store, [["seq_len", 3], store]],
        lambda store: [["seq_len", 0], store],
        lambda store: [["ranges", [0, 12, 1]], [["seq_len", True], store]],
        lambda store: [["seq_len", 10**12], store],
        lambda store: [["ranges", [0, 10**18, 1]], store],
        lambda store: [["ranges", [0, 12, 0]], store],
        lambda store: [["ranges", [-5, 12, 1]], store],
        lambda store: [["listed", *[10**30] * 12], store],
        lambda store: [["sampled", 10**18, 12, 0, "", False], store],
        lambda store: [["sampled", 25, -1, 0, "", True], store],
        lambda store: [["long list", "0"], store],
        lambda store: [["shuffled"], store],
    ],
)
def test_a_bad_recipe_is_refused_when_a_step_is_traced(store, state, recipe):
    with pytest.raises(h5store.StateError):
        h5store.trace(
            edited(state, ["sources", "a", "recipe"], recipe(store.fingerprint)), store, 1
        )


def test_a_step_too_large_to_list_is_refused(store, state):
    with pytest.raises(h5store.StateError, match="at most"):
        h5store.trace(edited(state, ["legs", 1, 4], [2**50, 2**50, False]), store, 3)


def edited(state, path, value):
    inner = history = json.loads(state["history"])
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return signed(state, history)


def paths(value):
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    for key in keys:
        yield [key]
        yield from ([key, *rest] for rest in paths(value[key]))


ODD = [None, True, -1, 0, 1, 5, 2**61, 10**30, 1e-320, 0.5, float("inf"), "", "a", [], [0], {}]


@settings(max_examples=300)
@given(data=st.data())
def test_any_one_edit_gives_a_state_that_works_or_a_state_error(store, state, data):
    path = data.draw(st.sampled_from(list(paths(json.loads(state["history"])))))
    changed = edited(state, path, data.draw(st.sampled_from(ODD)))
    with contextlib.suppress(h5store.StateError):
        sampler = sampler_of(store, 3)
        sampler.load_state_dict(changed)
        assert next(iter(sampler)) and sampler.progress() and sampler.state_dict()
    with contextlib.suppress(h5store.Error):
        h5store.trace(changed, store, 1, accumulation=2)
