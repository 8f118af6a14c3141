import json

import numpy as np
import pytest
import slow_order as slow
import yaml
from hypothesis import given
from hypothesis import strategies as st
from made import GPT2, numbers, store_of

import h5store
from h5store.loaders import HDF5Dataset, Mixture, ResumableSampler, Split
from h5store.preprocess import prepare

RATIOS = {"train": 0.8, "val": 0.2}
HEAD = "format: h5store-split\nversion: 1\nsize: 10\nfingerprint: ''\n"


def lists(split):
    return {name: split.indices(name).tolist() for name in split}


@given(
    st.integers(0, 300),
    st.lists(st.integers(0, 9), min_size=1, max_size=7).filter(any),
    st.sampled_from([0, 3]),
    st.integers(),
)
def test_parts_are_disjoint_of_the_right_size_and_lose_nothing(size, weights, spare, seed):
    ratios = {f"p{9 - n}": weight / (sum(weights) + spare) for n, weight in enumerate(weights)}
    parts = lists(Split(range(size), ratios, seed))
    assert parts == slow.split(size, ratios, seed) and list(parts) == list(ratios)
    taken = [index for part in parts.values() for index in part]
    assert len(set(taken)) == len(taken) and (spare or sorted(taken) == list(range(size)))
    assert all(abs(len(parts[name]) - ratio * size) < 1.001 for name, ratio in ratios.items())


def test_a_part_of_a_thousand_resumes_from_a_small_state(tmp_path):
    dataset = HDF5Dataset(numbers(tmp_path / "s", 3000))
    sampler = ResumableSampler(dataset.split({f"{n:03}": 0.001 for n in range(1000)})["999"])
    sampler.load_state_dict(state := sampler.state_dict())
    assert len(sampler) == 3 and len(json.dumps(state)) < 4096


def test_any_sized_dataset_is_split_as_a_store_is(tmp_path):
    ours = HDF5Dataset(numbers(tmp_path / "s", 30)).split(RATIOS, seed=3)
    theirs = Split([f"sample {n}" for n in range(30)], RATIOS, seed=3)
    assert lists(ours) == lists(theirs) != lists(Split(range(30), RATIOS, seed=4))
    assert [int(sample["value"]) for sample in ours["val"]] == lists(ours)["val"]
    assert list(theirs["val"]) == [f"sample {n}" for n in lists(ours)["val"]]
    assert set(Split(theirs["train"], RATIOS)["val"]) < set(theirs["train"])
    with pytest.raises(h5store.StateError, match="the dataset had"):
        other = Split(range(30), RATIOS, seed=4)["val"]
        ResumableSampler(other).load_state_dict(ResumableSampler(theirs["val"]).state_dict())


def test_a_split_is_saved_small_loads_again_and_refuses_other_data(tmp_path):
    dataset, file = HDF5Dataset(numbers(tmp_path / "s", 5000)), tmp_path / "new" / "split.yaml"
    split = dataset.split({"yes": np.float64(1 / 3), "1e3": 2 / 3}, seed=np.int64(3))
    assert not Split.exists(file)
    split.save(file)
    assert Split.exists(file) and list(file.parent.iterdir()) == [file]
    assert file.stat().st_size < 200
    again = Split.load(file, dataset)
    assert lists(again) == lists(split) and again["yes"].fingerprint == split["yes"].fingerprint
    for other in (dataset[1:], dataset[::-1], range(5000)):
        with pytest.raises(h5store.StateError, match="is a split of 5,000 samples"):
            Split.load(file, other)


def test_a_failed_save_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(h5store.Error, match="folder"):
        Split(range(10), RATIOS).save(tmp_path / "folder")
    with pytest.raises(h5store.UsageError, match="local path"):
        Split(range(10), RATIOS).save("memory://split.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_plain_lists_of_indices_load_in_their_order_and_save_again(tmp_path):
    parts = {"test": [], "train": [7, 0, 3], "val": [9, 1]}
    (tmp_path / "plain.yaml").write_text(yaml.dump(parts))
    dataset = HDF5Dataset(numbers(tmp_path / "s", 10))
    split = Split.load(tmp_path / "plain.yaml", dataset)
    assert [int(sample["value"]) for sample in split["train"]] == [7, 0, 3]
    split.save(tmp_path / "ours.yaml")
    assert lists(Split.load(tmp_path / "ours.yaml", dataset)) == parts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "key: value"),
        ("{}", "either ratios or"),
        ("train: [1, 2", "not plain YAML"),
        ("train: !!python/tuple [1]", "not plain YAML"),
        ("train: [1, 10]", "Index 10 is out of range"),
        ("train: [1, 2]\nval: [2]", "Index 2 is listed twice"),
        ("train: [1.5]", "1.5"),
        ("train: 0.8", "0.8"),
        (HEAD, "either ratios or"),
        (HEAD + "ratios: {a: 0.7, b: 0.7}", "more than 1"),
        (HEAD + "ratios: {a: 1}\nsead: 1", "unknown key sead"),
        (HEAD.replace("version: 1", "version: 2"), "Upgrade"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    if text is not None:
        (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(h5store.StateError, match=f"bad.yaml.*{message}"):
        Split.load(tmp_path / "bad.yaml", range(10))


@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        ({"a": 0.7, "b": 0.4}, "1.1, more than 1"),
        ({"a": -0.1}, "'a' is -0.1"),
        ({"a": float("nan")}, "nan"),
        ({"a": 0}, "One must be positive"),
        ({1: 0.5}, "must be text"),
        ([0.5, 0.5], "by name"),
    ],
)
def test_bad_ratios_are_refused_by_value(ratios, message):
    with pytest.raises(h5store.UsageError, match=message):
        Split(range(10), ratios)


def test_an_unknown_name_and_a_mixture_are_refused():
    split = Split(range(10), RATIOS)
    assert "test" not in split and split.get("test") is None
    for look_up in (split.__getitem__, split.indices):
        with pytest.raises(h5store.Error, match="no part 'test', only train, val"):
            look_up("test")
    with pytest.raises(h5store.UsageError, match="split its sources"):
        Split(Mixture({"a": range(10)}), RATIOS)


def test_samples_that_share_a_record_are_split_only_when_that_is_asked_for(tmp_path):
    texts, halves = [f"text number {n}" for n in range(20)], {"a": 0.5, "b": 0.5}
    docs = HDF5Dataset(store_of(tmp_path / "docs", texts, seq_len=None))
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    settings = {"seq_len": None, "per_turn": True, "chat_template": "plain", "tokenizer": GPT2}
    long = HDF5Dataset(prepare(docs.store, tmp_path / "long", where="tokens > 14"))
    for dataset, reason in [
        (docs + long, "more than one of the stores"),
        (docs.pack(16), "cut documents"),
        (docs.pack(8, "best-fit")[2:], "cut documents"),
        (HDF5Dataset(store_of(tmp_path / "rows", texts)), "cut documents"),
        (HDF5Dataset(store_of(tmp_path / "fit", texts, packing="best-fit", seq_len=8)), "cut doc"),
        (
            HDF5Dataset(store_of(tmp_path / "turns", [{"messages": turns}] * 4, **settings)),
            "line 1",
        ),
        (docs + docs[:1], "a document twice"),
        (docs.select([0, 1, 0]).pack(32, "none"), "a document twice"),
        (docs.pack(32, "none") + docs.pack(32, "none", seed=1), "a document twice"),
    ]:
        with pytest.raises(h5store.UsageError, match=f"{reason}.*by='sample'"):
            dataset.split(halves)
        dataset.split(halves, by="sample").save(tmp_path / "split.yaml")
        assert sum(map(len, Split.load(tmp_path / "split.yaml", dataset).values())) == len(dataset)
    for dataset in (docs, docs[:5] + docs[5:], docs[:10] + long, docs.pack(32, "best-fit")):
        parts = dataset.split(halves).values()
        lines = [line for part in parts for n in range(len(part)) for _, line in part.origin(n)]
        assert sorted(lines) == list(range(1, 21))
