"""Planning a mixture, changing its row length, and taking documents out of a running job."""

import json
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from made import documents_of, numbers, store_of

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader


@pytest.fixture
def sources(tmp_path):
    short = documents_of(tmp_path / "short", [[1] * (1 + n % 3) for n in range(90)])
    return {"short": short, "long": documents_of(tmp_path / "long", [[2] * 8] * 14)}


def tokens_by_id(loader):
    batches = [batch["input_ids"][batch["attention_mask"] > 0] for batch in loader]
    return Counter(torch.cat(batches).tolist())


def test_weights_in_tokens_give_those_shares_of_tokens(sources):
    mixture = Mixture(sources, {"short": 1, "long": 1}, unit="tokens")
    assert mixture.fingerprint == Mixture(sources, {"short": 4, "long": 1}).fingerprint
    assert tokens_by_id(RestartableDataLoader(mixture, 25, num_samples=225)) == {1: 360, 2: 360}
    view = {"short": HDF5Dataset(sources["short"]).where("tokens == 1"), "long": sources["long"]}
    by_tokens = Mixture(view, {"short": 1, "long": 1}, unit="tokens")
    assert by_tokens.fingerprint == Mixture(view, {"short": 8, "long": 1}).fingerprint


def test_an_epoch_holds_exactly_the_passes_that_were_asked_for(sources):
    indexed = {name: HDF5Dataset(store, with_index=True) for name, store in sources.items()}
    mixture = Mixture(indexed, epochs={"short": 1, "long": 3})
    loader = RestartableDataLoader(mixture, 7, shuffle=True)
    assert len(mixture) == 132
    for _ in range(2):
        pairs = (zip(b["source_index"].tolist(), b["index"].tolist(), strict=True) for b in loader)
        seen = Counter(pair for some in pairs for pair in some)
        assert seen == {(0, n): 1 for n in range(90)} | {(1, n): 3 for n in range(14)}


def test_max_epochs_is_an_error_at_the_start_where_the_length_is_known(sources):
    mixture = Mixture(sources, {"short": 1, "long": 1}, max_epochs=2)
    assert len(list(RestartableDataLoader(mixture, 4, num_samples=56))) == 14
    with pytest.raises(h5store.UsageError, match=r"passes over 'long', and its max_epochs is 2"):
        RestartableDataLoader(mixture, 4, num_samples=60)
    loader = RestartableDataLoader(mixture, 4)
    with pytest.raises(h5store.UsageError, match="max_epochs"):
        list(loader)
    assert loader.progress()["long"]["passes"] == 2


def test_a_source_that_repeats_very_often_is_warned_of(sources):
    with pytest.warns(UserWarning, match="1,500 times over 'long'"):
        RestartableDataLoader(Mixture(sources, {"short": 1, "long": 99}), num_samples=21_212)


def test_progress_tells_of_any_step_without_moving(sources):
    loader = RestartableDataLoader(Mixture(sources, {"short": 3, "long": 1}), 8)
    report = loader.progress(step=13)
    assert report["long"] == {
        "samples": 26,
        "share": 0.25,
        "passes": 26 / 14,
        "tokens": 208,
        "token_share": 208 / (208 + 156),
    }
    assert (report["short"]["tokens"], loader.step) == (156, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "bytes"}, "'samples' or 'tokens'"),
        ({"unit": "tokens"}, "does not count its tokens"),
        ({"epochs": {"a": 1}, "weights": {"a": 1}}, "leave weights"),
        ({"epochs": {"a": 1, "b": 1}}, "no source"),
        ({"max_epochs": -1}, "0 or more"),
    ],
)
def test_a_plan_that_cannot_be_is_refused(tmp_path, options, message):
    with pytest.raises(h5store.UsageError, match=message):
        Mixture({"a": numbers(tmp_path / "a", 5)}, **options)


@pytest.mark.parametrize("keep_old", [False, True])
def test_a_resumed_mixture_moves_to_longer_rows_and_repeats_nothing(tmp_path, keep_old):
    ids = [[n] * (2 if n < 20 else 8) for n in range(30)]
    docs = HDF5Dataset(documents_of(tmp_path / "docs", ids))
    short, long = docs.where("tokens <= 4").pack(4), docs.where("tokens > 4").pack(8)
    first = RestartableDataLoader(Mixture({"short": short}), 2, shuffle=True)
    seen = tokens_by_id(first)
    weights = {"long": 1, "short": 0} if keep_old else {"long": 1}
    both = {"long": long, "short": short}
    mixture = Mixture({name: both[name] for name in weights}, weights, allow_change=True)
    second = RestartableDataLoader(mixture, 2, shuffle=True, num_samples=10)
    with warnings.catch_warnings(action="error"):
        second.load_state_dict(first.state_dict())
    assert seen + tokens_by_id(second) == {n: len(some) for n, some in enumerate(ids)}


@pytest.mark.parametrize("kind", ["rows", "packed", "mixture"])
def test_without_blanks_a_document_and_leaves_every_other_token_at_its_step(tmp_path, kind):
    texts = [letter * 5 for letter in "abcdefghijkl"]
    store = store_of(tmp_path / "s", texts, seq_len=8 if kind == "rows" else None)
    dataset = HDF5Dataset(store, seq_len=8)
    if kind == "mixture":
        dataset = Mixture({"s": dataset, "t": store_of(tmp_path / "t", ["z" * 31], seq_len=8)})
    origin = store.info()["inputs"][0]["path"], 4
    unbroken = list(RestartableDataLoader(dataset, 2, shuffle=True))
    first = RestartableDataLoader(dataset, 2, shuffle=True)
    resumed = RestartableDataLoader(dataset.without([origin]), 2, shuffle=True)
    resumed.load_state_dict(first.state_dict())
    batches = list(resumed)
    assert sum(int((batch["input_ids"] == ord("d")).sum()) for batch in unbroken) == 5
    for was, now in zip(unbroken, batches, strict=True):
        removed = was["input_ids"] == ord("d")
        assert torch.equal(now["input_ids"], was["input_ids"].masked_fill(removed, 256))
        assert (now["labels"][removed] == -100).all()

    more = dataset.without([origin]).without([(origin[0], 5)])
    RestartableDataLoader(more, 2, shuffle=True).load_state_dict(resumed.state_dict())
    with pytest.raises(h5store.StateError, match="lacks 1 of the run's calls of without"):
        first.load_state_dict(resumed.state_dict())


def test_a_batch_with_no_target_left_is_announced(sources):
    loader = RestartableDataLoader(HDF5Dataset(sources["short"]).without("tokens < 3"), 2)
    with pytest.warns(UserWarning, match="position 0 has no target left"):
        assert (next(iter(loader))["labels"] == -100).all()
    with warnings.catch_warnings(action="error"):
        assert next(iter(loader))["labels"].tolist() == [[1, 1, 1], [-100] * 3]


@pytest.mark.filterwarnings("ignore:The batch at position")
def test_a_committed_version_2_state_resumes_over_the_committed_document_store():
    data = Path(__file__).parents[1] / "data"
    docs = HDF5Dataset(data / "store-v2", with_index=True)
    docs = docs.without(docs.origin(1))
    options = {"shuffle": True, "seed": 4, "group_by_length": True, "permute_batch": True}
    loader = RestartableDataLoader(docs, 2, num_samples=9, **options)
    state = json.loads((data / "state-v2.json").read_text())
    loader.load_state_dict(state)
    assert (state["version"], loader.state_dict()["position"]) == (2, state["position"])
    assert [batch["index"].tolist() for batch in loader] == [[0, 0], [1, 1], [2, 1], [2]]
