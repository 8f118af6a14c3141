"""Mixtures. Most sources here are lists of (name, index), so a batch says where it came from."""

import json
import tracemalloc
from collections import Counter

import pytest
import slow_order as slow
import torch
from hypothesis import given
from hypothesis import strategies as st
from made import GPT2, numbers, store_of
from torch.utils.data import DataLoader

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, ResumableSampler

SIZES = {"a": 31, "b": 7, "c": 1, "d": 12}


def mixed(weights, names=None, **options):
    sources = {name: [(name, i) for i in range(SIZES[name])] for name in names or weights}
    return Mixture(sources, weights, **options)


def loader_of(data, state=None, batch_size=1, **order):
    loader = RestartableDataLoader(data, batch_size, True, collate_fn=list, **order)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def take(loader, batches):
    return [sample for _ in range(batches) for sample in next(iter(loader))]


def assert_each_source_goes_on(seen):
    draws = Counter()
    for name, index in seen:
        assert index == slow.index(draws[name], SIZES[name], 0, name)
        draws[name] += 1


def assert_in_proportion(seen, weights):
    draws = Counter()
    for count, (drawn, _) in enumerate(seen, 1):
        draws[drawn] += 1
        assert weights[drawn]
        assert all(
            abs(draws[n] - count * w / sum(weights.values())) < 2 for n, w in weights.items()
        )


weightings = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(0, 9), min_size=1).filter(
    lambda weights: any(weights.values())
)


@pytest.mark.filterwarnings("ignore:One epoch passes", "ignore:With . ranks")
@given(
    st.lists(st.tuples(weightings, st.integers(1, 3), st.integers(0, 4)), min_size=2, max_size=4)
)
def test_as_weights_sources_and_ranks_change_each_source_goes_on_at_its_next_sample(restarts):
    state, seen = None, []
    for weights, world_size, steps in restarts:
        options = {"batch_size": 3, "num_samples": 10**6, "world_size": world_size}
        data = mixed(weights, allow_change=True)
        ranks = [loader_of(data, state, rank=rank, **options) for rank in range(world_size)]
        seen += [sample for _ in range(steps) for loader in ranks for sample in take(loader, 1)]
        state = ranks[-1].state_dict()
        again = loader_of(mixed(weights), state, rank=0, **options)  # no flag is needed now
        assert again.peek() == ranks[0].peek()
    assert_each_source_goes_on(seen)
    counts = {name: one["samples"] for name, one in ranks[0].progress().items() if one["samples"]}
    assert counts == Counter(name for name, _ in seen)


def test_new_weights_and_a_new_source_need_allow_change():
    before = loader_of(mixed({"a": 1, "b": 1}), batch_size=1000, num_samples=1000)
    seen, weights = take(before, 1), {"a": 2, "b": 1, "d": 1}
    with pytest.raises(h5store.StateError, match=r"were \[a=0.5, b=0.5\].*allow_change=True"):
        loader_of(mixed(weights), before.state_dict())
    after = loader_of(mixed(weights, allow_change=True), before.state_dict(), 500, num_samples=1000)
    later = take(after, 2)
    assert_in_proportion(seen, {"a": 1, "b": 1})
    assert_in_proportion(later, weights)
    assert_each_source_goes_on(seen + later)


def test_the_scale_and_order_of_weights_and_unused_sources_change_nothing():
    first = loader_of(mixed({"a": 0.7, "b": 0.3}), num_samples=50)
    take(first, 5)
    second = loader_of(mixed({"d": 0, "b": 30, "a": 70}), first.state_dict(), num_samples=50)
    assert list(first) == list(second)


def test_a_schedule_changes_the_weights_at_its_positions_and_resumes_anywhere():
    def data(**more):
        schedule = {10: {"b": 1}, 17: {"a": 1, "d": 3}} | more.pop("schedule", {})
        return mixed({"a": 2, "b": 1}, "abd", schedule=schedule, **more)

    unbroken = take(loader_of(data(), batch_size=50), 1)
    assert_in_proportion(unbroken[:10], {"a": 2, "b": 1})
    assert_in_proportion(unbroken[10:17], {"b": 1})
    assert_in_proportion(unbroken[17:], {"a": 1, "d": 3})
    assert_each_source_goes_on(unbroken)
    loader = loader_of(data())
    for position in range(20):
        loader.seek(position)
        assert take(loader_of(data(), loader.state_dict(), 50), 1) == unbroken[position:]
    with pytest.raises(h5store.StateError, match="a=1 from position 30"):
        loader_of(data(schedule={30: {"a": 1}}), loader.state_dict())
    changed = data(schedule={30: {"a": 1}}, allow_change=True)
    later = take(loader_of(changed, loader.state_dict(), 50), 1)
    assert later[:11] == unbroken[19:30] and {name for name, _ in later[11:]} == {"a"}


def test_a_plain_datasets_run_becomes_a_mixture(tmp_path):
    old = HDF5Dataset(numbers(tmp_path / "old", 20))
    sources = {"new": numbers(tmp_path / "new", 20, 100).path, "old": old}
    unbroken = next(iter(RestartableDataLoader(old, 20, True)))["value"].tolist()
    before = RestartableDataLoader(old, 8, True)
    next(iter(before))
    after = RestartableDataLoader(Mixture(sources, allow_change=True), 32, True)
    after.load_state_dict(before.state_dict())
    again = RestartableDataLoader(Mixture(sources), 32, True)
    again.load_state_dict(after.state_dict())
    assert [value for value in again.peek()["value"].tolist() if value < 100] == unbroken[8:]
    for data, state, message in [
        (Mixture(sources), before.state_dict(), "allow_change"),
        (Mixture({"new": sources["new"]}, allow_change=True), before.state_dict(), "without it"),
        (old, after.state_dict(), "was a mixture"),
    ]:
        with pytest.raises(h5store.StateError, match=message):
            RestartableDataLoader(data, 8, True).load_state_dict(state)


def test_allow_change_covers_neither_other_data_under_a_name_nor_a_new_name(tmp_path):
    one, other = numbers(tmp_path / "one", 9), numbers(tmp_path / "other", 9, 100)
    state = loader_of(Mixture({"a": one})).state_dict()
    for sources, message in [({"a": other}, "a new name"), ({"b": one}, "was called 'a'")]:
        with pytest.raises(h5store.StateError, match=message):
            loader_of(Mixture(sources, allow_change=True), state)


def test_going_back_to_a_source_that_has_left_needs_it_again():
    before = loader_of(mixed({"a": 1, "b": 1}))
    seen = take(before, 6)
    after = loader_of(mixed({"a": 1}, allow_change=True), before.state_dict())
    with pytest.raises(h5store.UsageError, match="'b', which is no longer a source"):
        after.seek(0)
    again = loader_of(mixed({"a": 1, "b": 0}), after.state_dict())
    again.seek(0)
    assert after.step == 6 and take(again, 6) == seen


def test_progress_and_the_default_epoch_and_weights():
    loader = loader_of(mixed({"a": 3, "b": 1, "c": 0}), batch_size=4)
    assert len(loader.dataset) == 39 and len(loader) == 10
    take(loader, 7)
    assert loader.progress() == {
        "a": {"samples": 21, "share": 0.75, "passes": 21 / 31},
        "b": {"samples": 7, "share": 0.25, "passes": 1},
        "c": {"samples": 0, "share": 0, "passes": 0},
    }
    by_size = take(loader_of(mixed(None, "abcd"), batch_size=51), 1)
    assert sorted(by_size) == [(name, i) for name, size in SIZES.items() for i in range(size)]


def test_hundreds_of_sources_and_ten_billion_samples_take_little_memory():
    sources = {f"s{n}": range(n * 10**8, (n + 1) * 10**8) for n in range(300)}
    tracemalloc.start()
    try:
        loader = loader_of(Mixture(sources, dict.fromkeys(sources, 1)), batch_size=300)
        loader.seek(10**8 * 9 // 10)
        batch = loader.peek()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(value // 10**8 for value in batch) == list(range(300)) and peak < 5e6


def plain(batches):
    return [{name: torch.as_tensor(v).tolist() for name, v in one.items()} for one in batches]


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("style", [{}, {"style": "shifted"}, {"varlen": True}])
@pytest.mark.parametrize("packings", [("none", "none"), ("concat", "best-fit")])
def test_the_fast_path_and_the_per_sample_path_give_equal_batches(tmp_path, packings, style, trim):
    stores = [
        store_of(tmp_path / name, [name * (n % 7 + 1) for n in range(30)], packing=packing)
        for name, packing in zip("ab", packings, strict=True)
    ]
    a, b = (HDF5Dataset(store, with_index=True, **style) for store in stores)
    data = Mixture({"b": b[::-1], "a": a + a[2:]}, {"a": 2, "b": 1})
    fast, by_sample = (
        plain(RestartableDataLoader(one, 3, True, trim_padding=trim))
        for one in (data, data.with_transform(dict))
    )
    assert fast == by_sample
    assert ("position_ids" in fast[0]) == (bool(style) or "best-fit" in packings)
    for batch in () if "varlen" in style else fast:
        for ids, source, row in zip(
            *map(batch.get, ["input_ids", "source_index", "index"]), strict=True
        ):
            stored = data.sources[data.names[source]].store[row]["input_ids"].tolist()
            assert ids == stored[: len(ids)]
    if not trim:
        sampler = ResumableSampler(data, 3, shuffle=True)
        assert plain(DataLoader(data, batch_sampler=sampler, collate_fn=data.collate)) == fast


def test_indexing_gives_the_unshuffled_stream():
    data = mixed({"a": 1, "b": 3})
    unshuffled = RestartableDataLoader(data, 38, collate_fn=list)
    assert list(data) == next(iter(unshuffled)) and data[-1] == data[37]


def test_a_sampler_for_sources_in_another_order_is_refused():
    for stand_in in (mixed({"b": 1, "a": 1}), range(38)):
        with pytest.raises(h5store.UsageError, match="another dataset"):
            RestartableDataLoader(mixed({"a": 1, "b": 1}), batch_sampler=ResumableSampler(stand_in))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": {"a": -1, "b": 2}}, "'a' is -1"),
        ({"weights": {"a": float("inf"), "b": 2}}, "inf"),
        ({"weights": {"a": 0, "b": 0}}, "is 0"),
        ({"weights": {"a": 1}}, "'b' has no weight"),
        ({"weights": {"a": 1, "b": 1, "bb": 1}}, r"'bb', but no source \(did you mean b"),
        ({"weights": [1, 1]}, "by name"),
        ({"schedule": {5: {"a": -2}}}, "-2"),
        ({"schedule": {-5: {"a": 1}}}, "-5"),
        ({"schedule": {10**30: {"a": 1}}}, "a run ends"),
        ({"schedule": [{"a": 1}]}, "by position"),
        ({"schedule": {0: {"a": 1}}, "weights": {"b": 1}}, "position 0"),
        ({"sources": {"a": [1], "b": []}}, "'b' is empty"),
        ({"sources": {"a": iter([1])}}, "len"),
        ({"sources": {"": [1]}}, "must be text"),
        ({"sources": {"a": Mixture({"b": [1]})}}, "is a Mixture"),
        ({"sources": [[1]]}, "by name"),
    ],
)
def test_bad_input_is_refused_by_value(arguments, message):
    with pytest.raises(h5store.UsageError, match=message):
        Mixture(**{"sources": {"a": [1], "b": [2]}} | arguments)


def test_sources_of_other_tokenizers_shapes_or_styles_are_refused(tmp_path):
    first = store_of(tmp_path / "first", ["abc"])
    for other, message in [
        (store_of(tmp_path / "words", ["abc"], tokenizer=GPT2), "tokenizer"),
        (store_of(tmp_path / "long", ["abc"], seq_len=32), "32"),
        (HDF5Dataset(first, "shifted"), "style"),
        (numbers(tmp_path / "numbers", 3), "custom"),
    ]:
        with pytest.raises(h5store.UsageError, match=f"'a' and 'b' cannot be mixed.*{message}"):
            Mixture({"a": first, "b": other})
