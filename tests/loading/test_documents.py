"""Batches of unpacked documents, with their columns."""

import numpy as np
import pytest
import torch
from made import documents_of, store_of
from transformers import LlamaConfig, LlamaForCausalLM

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, evaluation_loader

PAD = 256
IDS = [[1, 2, 3], [4, 5], [6, 7, 8, 9, 10], [11]]
COLUMNS = {"weight": [0.5, 2.0, None, 1.0], "domain": ["web", None, "code", "web"]}
COLUMNS |= {"count": [3, 1, None, 7], "pair": [[1, 2], [3, 4], [5, 6], [7, 8]]}


@pytest.fixture
def store(tmp_path):
    doubled = [[2.0 * token for token in ids] for ids in IDS]
    return documents_of(tmp_path / "docs", IDS, columns=COLUMNS, per_token={"doubled": doubled})


def first(dataset, size=3, **options):
    batch = RestartableDataLoader(dataset, size, **options).peek()
    return {name: v.tolist() if torch.is_tensor(v) else v for name, v in batch.items()}


def same(sample):
    return sample


@pytest.fixture(params=["whole batches", "samples"])
def routed(request):
    """A transform sends a batch the long way, and must change nothing."""
    return lambda dataset: dataset.with_transform(same) if request.param == "samples" else dataset


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes)).eval()


def test_a_document_has_no_padding_and_a_batch_is_as_wide_as_its_longest(store, routed):
    docs = routed(HDF5Dataset(store))
    assert docs[1]["input_ids"].tolist() == [4, 5]
    assert docs.lengths.tolist() == [3, 2, 5, 1]
    assert first(docs, 2) == {
        "input_ids": [[1, 2, 3], [4, 5, PAD]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[1, 2, 3], [4, 5, -100]],
    }
    assert docs.collate([docs[0], docs[1]])["labels"].tolist() == first(docs, 2)["labels"]


def test_padding_goes_on_either_side_up_to_a_multiple(store, routed):
    docs = routed(HDF5Dataset(store, columns=["doubled"]))
    assert first(docs, 2, pad_to_multiple_of=4, padding_side="left") == {
        "input_ids": [[PAD, 1, 2, 3], [PAD, PAD, 4, 5]],
        "attention_mask": [[0, 1, 1, 1], [0, 0, 1, 1]],
        "labels": [[-100, -100, 2, 3], [-100, -100, -100, 5]],
        "position_ids": [[0, 0, 1, 2], [0, 0, 0, 1]],
        "doubled": [[0, 2, 4, 6], [0, 0, 8, 10]],
    }


@pytest.mark.parametrize(
    ("style", "options"),
    [
        ({}, {}),
        ({}, {"padding_side": "left", "pad_to_multiple_of": 8}),
        ({"varlen": True}, {}),
        ({"isolate_documents": True}, {"pad_to_multiple_of": 8}),
        ({"isolate_documents": True}, {"padding_side": "left"}),
    ],
)
def test_the_loss_of_a_batch_is_that_of_its_documents_alone(store, model, style, options):
    batch = RestartableDataLoader(HDF5Dataset(store, **style), 3, **options).peek()
    alone = [torch.tensor([ids]) for ids in IDS[:3]]
    total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in alone)
    torch.testing.assert_close(model(**batch).loss, total / 7)


def test_varlen_joins_documents_and_their_token_columns(store, routed):
    batch = first(routed(HDF5Dataset(store, varlen=True, columns=["doubled", "weight"])), 2)
    assert (batch["input_ids"], batch["doubled"]) == ([[1, 2, 3, 4, 5]], [[2, 4, 6, 8, 10]])
    assert (batch["cu_seq_lens_q"], batch["max_length_q"]) == ([0, 3, 5], 3)
    assert (batch["seq_idx"], batch["weight"]) == ([[0, 0, 0, 1, 1]], [0.5, 2.0])


def test_flash_attention_gets_its_longest_document_as_a_python_int(store):
    batch = RestartableDataLoader(HDF5Dataset(store).pack(6, "best-fit"), 2).peek()
    assert type(batch["max_length_q"]) is type(batch["max_length_k"]) is int
    starts = (batch["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
    assert batch["cu_seq_lens_k"].tolist() == [*starts, 12]


def test_only_the_named_columns_reach_the_batch(store, routed):
    batch = first(routed(HDF5Dataset(store, columns=["weight", "domain", "pair"])))
    assert np.array_equal(batch["weight"], [0.5, 2.0, np.nan], equal_nan=True)
    assert batch["domain"] == ["web", None, "code"]
    assert batch["pair"] == [[1, 2], [3, 4], [5, 6]]
    assert "doubled" not in batch


def test_a_column_as_long_as_the_documents_is_not_taken_for_tokens(store, routed):
    docs = routed(HDF5Dataset(store, columns=["pair"]).select([1, 1]))
    assert first(docs, 2, pad_to_multiple_of=4)["pair"] == [[3, 4], [3, 4]]


def test_in_packed_rows_columns_follow_their_tokens(store, routed):
    docs = HDF5Dataset(store, columns=["count", "domain", "doubled"]).where("count is not None")
    batch = first(routed(docs.pack(4, "concat")), 2)
    assert batch["input_ids"] == [[1, 2, 3, 4], [5, 11, PAD, PAD]]
    assert batch["doubled"] == [[2, 4, 6, 8], [10, 22, 0, 0]]
    assert batch["count"] == [[3, 3, 3, 1], [1, 7, 0, 0]]
    assert batch["domain"] == [["web", None], [None, "web"]]


def test_added_columns_follow_views_packing_and_workers(store):
    view = HDF5Dataset(store).select([3, 0, 2])
    top = [np.stack([ids, ids], axis=1) for ids in (IDS[3], IDS[0], IDS[2])]
    added = view.with_columns(score=torch.tensor([30.0, 0.5, 20.0]), top=top, name=["d", "a", "c"])
    assert added.fingerprint == view.fingerprint
    batch = next(iter(RestartableDataLoader(added[1:] + added[:1], 3, num_workers=1)))
    assert (batch["score"].tolist(), batch["name"]) == ([0.5, 20, 30], ["a", "c", "d"])
    assert batch["top"][:, :, 1].tolist() == [[1, 2, 3, 0, 0], IDS[2], [11, 0, 0, 0, 0]]
    rows = first(added.pack(9, "concat"), 1)
    assert rows["score"] == [[30] + [0.5] * 3 + [20] * 5]


def test_the_sides_of_a_pair_share_a_width_and_split_a_token_column(tmp_path, routed):
    records = [
        {"prompt": "q", "chosen": "ab", "rejected": "c"},
        {"prompt": "r", "chosen": "d", "rejected": "efg"},
    ]
    docs = HDF5Dataset(store_of(tmp_path / "pairs", records, seq_len=None))
    counted = docs.with_columns(at=[np.arange(1, length + 1) for length in docs.lengths])
    batch = first(routed(counted), 2)
    assert batch["chosen_at"] == [[1, 2, 3, 4, 0], [1, 2, 3, 0, 0]]
    assert batch["rejected_at"] == [[5, 6, 7, 0, 0], [4, 5, 6, 7, 8]]
    assert batch["rejected_attention_mask"] == [[1, 1, 1, 0, 0], [1] * 5]


def test_a_decoders_labels_keep_their_own_width_and_side(tmp_path, routed):
    records = [{"prompt": "abc", "completion": "x"}, {"prompt": "d", "completion": "yz"}]
    docs = HDF5Dataset(store_of(tmp_path / "s", records, seq_len=None, task="seq2seq"))
    batch = first(routed(docs), 2, padding_side="left")
    assert batch["input_ids"] == [[97, 98, 99], [PAD, PAD, 100]]
    assert batch["labels"] == [[120, 256, -100], [121, 122, 256]]


def test_a_mixture_pads_documents_of_several_stores_and_widens_their_columns(store, tmp_path):
    other = documents_of(tmp_path / "other", [[20] * 7], columns={"weight": [3]})
    sources = {name: HDF5Dataset(s, columns=["weight"]) for name, s in [("a", other), ("b", store)]}
    batch = first(Mixture(sources, {"a": 1, "b": 1}), 2)
    assert sorted(zip(batch["weight"], batch["input_ids"], strict=True)) == [
        (0.5, [1, 2, 3, PAD, PAD, PAD, PAD]),
        (3.0, [20] * 7),
    ]
    with pytest.raises(h5store.UsageError, match="All samples of a batch need the same"):
        Mixture({"a": sources["a"], "b": store})


def test_evaluation_gives_each_document_once(store):
    docs = HDF5Dataset(store, with_index=True)[:3]
    ranks = [evaluation_loader(docs, 1, rank=rank, world_size=2) for rank in range(2)]
    assert [[batch["index"].item() for batch in rank] for rank in ranks] == [[0, 2], [1, -1]]


def test_documents_too_long_for_the_workers_shared_memory_still_arrive(tmp_path):
    ids = [[7] * 200_000, [8, 9], [10] * 90_000]
    loader = RestartableDataLoader(HDF5Dataset(documents_of(tmp_path / "d", ids)), num_workers=1)
    assert [batch["input_ids"][0].tolist() for batch in loader] == ids


def test_fields_of_varying_length_are_padded_and_counted(tmp_path):
    with h5store.Writer(tmp_path / "w", {"x": ("float32", (None, 2)), "y": ("int8", ())}) as writer:
        writer.add({"x": [[1, 2]], "y": 1})
        writer.add({"x": [[3, 4], [5, 6]], "y": 0})
    assert first(HDF5Dataset(writer.store), 2) == {
        "x": [[[1, 2], [0, 0]], [[3, 4], [5, 6]]],
        "x_length": [1, 2],
        "y": [1, 0],
    }


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: HDF5Dataset(s, columns=["wieght"]), "did you mean weight.*domain"),
        (lambda s: HDF5Dataset(s, columns="weight"), "a list of names"),
        (lambda s: HDF5Dataset(s).with_columns(labels=[1] * 4), "key 'labels' of its own"),
        (lambda s: HDF5Dataset(s).with_columns(x=[1]), "1 values for 4 documents"),
        (lambda s: HDF5Dataset(s).with_columns(x=[[0] * 3, [0], [0] * 5, [0]]), "document 1 has 2"),
        (lambda s: HDF5Dataset(s).select([0, 0]).with_columns(x=[1, 2]), "repeats a document"),
        (lambda s: HDF5Dataset(s).pack(11).with_columns(x=[1]), "before pack"),
        (lambda s: HDF5Dataset(s).with_columns(x=[1] * 4).where("x > 0"), "cannot name 'x'"),
        (lambda s: HDF5Dataset(s).pack(8, seed=False), "give a seed"),
        (lambda s: first(HDF5Dataset(s, columns=["count"])), "made.jsonl, line 3.*is null"),
        (lambda s: first(HDF5Dataset(s, varlen=True), pad_to_multiple_of=8), "no padding"),
        (lambda s: first(HDF5Dataset(s).pack(11), padding_side="left"), "fixed width"),
        (lambda s: first(HDF5Dataset(s, "shifted"), padding_side="left"), "no attention mask"),
        (lambda s: first(HDF5Dataset(s), pad_to_multiple_of=8, collate_fn=list), "collate_fn"),
        (lambda s: first(HDF5Dataset(s).pack(11), group_by_length=True), "unpacked documents"),
    ],
)
def test_what_would_give_a_wrong_batch_is_refused(store, use, message):
    with pytest.raises(h5store.Error, match=message):
        use(store)


def test_a_state_of_another_filter_packing_or_length_is_refused_with_the_difference(store):
    docs = HDF5Dataset(store)
    state = RestartableDataLoader(docs.where("tokens > 1").pack(5, "concat")).state_dict()
    others = {
        "tokens > 2": docs.where("tokens > 2").pack(5, "concat"),
        "best-fit": docs.where("tokens > 1").pack(5, "best-fit"),
        "pack.10": docs.where("tokens > 1").pack(10, "concat"),
    }
    for difference, other in others.items():
        with pytest.raises(h5store.StateError, match=f"tokens > 1.*concat.* now .*{difference}"):
            RestartableDataLoader(other).load_state_dict(state)


@pytest.mark.parametrize("isolated", [False, True])
def test_shifted_rows_can_keep_their_last_target(store, tmp_path, isolated):
    options = {"style": "shifted", "keep_last_target": True, "isolate_documents": isolated}
    batch = first(HDF5Dataset(store, **options).pack(4, "concat"))
    assert batch["input_ids"] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, PAD]]
    if isolated:
        assert batch["shift_labels"] == [[2, 3, -100, 5], [-100, 7, 8, 9], [10, -100, -100, -100]]
    else:
        assert batch["shift_labels"] == [[2, 3, 4, 5], [6, 7, 8, 9], [10, 11, -100, -100]]
    rows = store_of(tmp_path / "rows", ["abcdefg"], seq_len=4)
    assert first(HDF5Dataset(rows, **options), 1)["shift_labels"] == [list(b"bcde")]


def test_long_answers_are_packed_only_once_overlong_says_how(tmp_path):
    records = [{"prompt": "a", "completion": "b" * length} for length in (2, 20)]
    answers = HDF5Dataset(store_of(tmp_path / "answers", records, seq_len=None))
    with pytest.raises(h5store.UsageError, match=r"1 of the 2 documents .* overlong='drop'"):
        answers.pack(8, "best-fit")
    with pytest.warns(UserWarning, match="1 dropped"):
        assert len(answers.pack(8, "best-fit", "drop")) == 1


def test_each_store_of_a_join_is_filtered_in_its_own_type(tmp_path):
    scores = {dtype: {"score": np.array([0.7, 0.5], dtype)} for dtype in ("float32", "float64")}
    stores = [documents_of(tmp_path / name, [[1], [2]], columns=scores[name]) for name in scores]
    assert len(HDF5Dataset(stores).where("score >= 0.7")) == 2
