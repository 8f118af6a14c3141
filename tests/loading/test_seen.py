"""What a run has seen, against the batches that it really gave."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made import documents_of, jsonl, store_of

import h5store
from h5store.numpy import Dataset, Loader, Mixture
from h5store.preprocess import prepare

PAD = 256


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Each token of a document is its number."""
    ids = [[number] * (1 + number * 7 % 13) for number in range(120)]
    return Dataset(documents_of(tmp_path_factory.mktemp("s") / "s", ids, shard_tokens=100))


def numbers(dataset):
    return {int(dataset[index]["input_ids"][0]) for index in range(len(dataset))}


def take(loader, steps):
    given = []
    for _ in range(steps):
        given += next(iter(loader))["input_ids"].ravel().tolist()
    return set(given) - {PAD}


@given(
    st.sampled_from([None, "concat", "best-fit"]),
    st.booleans(),
    st.sampled_from([{}, {"shuffle": True}, {"shuffle": True, "shuffle_window": 2}]),
    st.fixed_dictionaries({"drop_last": st.booleans(), "num_samples": st.sampled_from([None, 17])}),
    st.booleans(),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 14)), min_size=1, max_size=3),
    st.sets(st.integers(0, 20), max_size=3),
)
def test_seen_is_what_the_batches_held(documents, packing, mix, order, epoch, group, legs, skips):
    parts = [documents.where("tokens > 2")[:50], documents[80:]] if mix else [documents]
    parts = [part.pack(8, packing) if packing else part for part in parts]
    data = Mixture(dict(zip("ab", parts, strict=True)), {"a": 3, "b": 1}) if mix else parts[0]
    options, state, given = order | epoch | {"group_by_length": group and not packing}, None, set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("h5store.order.grouping._LEAST_GROUPS", 3)
        patch.setattr("h5store.order.grouping._LEAST_SAMPLES", 1)
        patch.setattr("h5store.storage.answers.WORTH_KEEPING", 0)
        for size, steps in legs:
            loader = Loader(data, size, **options)
            if state:
                loader.load_state_dict(state)
            for step in () if state else skips:
                loader.skip(step)
            given |= take(loader, steps)
            state, seen = loader.state_dict(), loader.seen()
            assert len(seen) == len(given)
            rest = documents.difference(seen)
            assert numbers(rest) == set(range(120)) - given
    if len(rest):
        sequel = Loader(rest, 2, shuffle=True)
        traced = h5store.trace(sequel.state_dict(), documents.store, 0, world_size=1)
        assert traced == sequel.trace(0)


def test_all_ranks_count(documents):
    ranks = [Loader(documents, 2, shuffle=True, rank=r, world_size=3) for r in range(3)]
    given = set().union(*(take(loader, 5) for loader in ranks))
    assert {frozenset(numbers(documents.difference(one.seen()))) for one in ranks} == {
        frozenset(range(120)) - given
    }


def test_a_run_moves_on_again_and_again_without_a_repeat(documents, tmp_path):
    rows = documents[:30].pack(16, "best-fit")
    loader = Loader(Mixture({"v0": rows}, {"v0": 1}), 1, shuffle=True)
    loader.skip(1)
    given, stores, sizes = take(loader, 2), [documents.store], []
    for version in range(1, 9):
        ids = [[number] * (1 + number * 7 % 13) for number in range(30 + 10 * version)][::-1]
        stores.append(documents_of(tmp_path / f"v{version}", ids))
        rows = Dataset(stores[-1]).difference(loader.seen()).pack(16 + version, "best-fit")
        state, name = loader.state_dict(), f"v{version}"
        mixture = Mixture({name: rows}, {name: 1}, allow_change=True)
        loader = Loader(mixture, 1, shuffle=True)
        loader.load_state_dict(json.loads(json.dumps(state)))
        new = take(loader, 3)
        assert not new & given
        given |= new
        sizes.append(len(json.dumps(state)))
    assert sizes[-1] < 1.6 * sizes[-2]
    step = loader.step - 1
    assert h5store.trace(loader.state_dict(), stores, step, world_size=1) == loader.trace(step)


def test_skipped_documents_and_a_records_other_samples_may_join_later(tmp_path):
    def pieces(record):
        return [{"text": record["text"] + mark} for mark in "!?."]

    def version(name, files):
        return Dataset(prepare(files, tmp_path / name, tokenizer="bytes", record_fn=pieces))

    files = [jsonl(tmp_path / f"{name}.jsonl", [f"{name}{n}" for n in range(9)]) for name in "ab"]
    old, new = version("v1", files[:1]), version("v2", files)
    loader = Loader(old, 2, shuffle=True)
    loader.skip(1)
    take(loader, 4)

    def resume(documents):
        mixture = Mixture({"v1": old, "v2": documents}, {"v1": 0, "v2": 1}, allow_change=True)
        Loader(mixture, 2, shuffle=True).load_state_dict(loader.state_dict())

    assert len(new.difference(loader.seen())) == 54 - 8
    resume(new.difference(loader.seen()))
    with pytest.raises(h5store.StateError, match=r"difference\(loader.seen\(\)\)"):
        resume(new)


def test_what_cannot_be_told_is_refused(documents, tmp_path):
    with pytest.raises(h5store.UsageError, match="HDF5Dataset"):
        Loader(range(9), 2).seen()
    loader = Loader(Dataset(store_of(tmp_path / "rows", ["some text"] * 9)), 2)
    take(loader, 1)
    with pytest.raises(h5store.UsageError, match="without --seq-len"):
        documents.difference(loader.seen())
    first = Loader(Mixture({"old": documents}, {"old": 1}), 2)
    take(first, 1)
    other = Dataset(documents_of(tmp_path / "other", [[200], [201]]))
    loader = Loader(Mixture({"new": other}, {"new": 1}, allow_change=True), 2)
    loader.load_state_dict(first.state_dict())
    with pytest.raises(h5store.UsageError, match=r"'old'.*weight 0"):
        loader.seen()
