import numpy as np
import pytest
import torch
from made import documents, pretrained, store_of
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from training import llama
from transformers import DataCollatorWithFlattening

import h5store
from h5store import UsageError
from h5store.loaders import HDF5Dataset, RestartableDataLoader, evaluation_loader

X, E = -100, 256  # no target; EOS, which is also the padding
A, B, C, D, F, G, H = b"abcdfgh"
TEXTS = ["first text", "second", "a third, longer text", "4", "the fifth one", "six", "seven?"]


def lists(batch):
    return {name: np.asarray(values).tolist() for name, values in batch.items()}


def first(dataset, **options):
    return next(iter(RestartableDataLoader(dataset, len(dataset), **options)))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("packed") / "s", TEXTS, packing="best-fit", seq_len=24)


def test_a_real_eos_is_a_target_though_it_equals_the_padding(tmp_path):
    store = store_of(tmp_path / "s", ["ab", "cdfgh"], packing="none", seq_len=7)
    ids = [[A, B, E, E, E, E, E], [C, D, F, G, H, E, E]]
    assert lists(first(HDF5Dataset(store))) == {
        "input_ids": ids,
        "attention_mask": [[1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]],
        "labels": [[A, B, E, X, X, X, X], [C, D, F, G, H, E, X]],
    }
    assert lists(first(HDF5Dataset(store, "shifted"))) == {
        "input_ids": ids,
        "shift_labels": [[B, E, X, X, X, X, X], [D, F, G, H, E, X, X]],
        "loss_mask": [[1, 1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0, 0]],
        "position_ids": [list(range(7))] * 2,
    }


def test_isolated_documents_count_from_zero_and_do_not_predict_each_other(tmp_path):
    store = store_of(tmp_path / "s", ["ab", "c"], packing="best-fit", seq_len=7)
    ids, positions = [[A, B, E, C, E, E, E]], [[0, 1, 2, 0, 1, 0, 1]]
    assert lists(first(HDF5Dataset(store))) == {
        "input_ids": ids,
        "position_ids": positions,
        "labels": [[X, B, E, X, E, X, X]],
        "cu_seq_lens_q": [0, 3, 5, 7],
        "cu_seq_lens_k": [0, 3, 5, 7],
        **dict.fromkeys(["max_length_q", "max_length_k"], 3),
        "use_cache": False,
    }
    shifted = lists(first(HDF5Dataset(store, "shifted")))
    assert (shifted["shift_labels"], shifted["position_ids"]) == (
        [[B, E, X, E, X, X, X]],
        positions,
    )
    together = lists(first(HDF5Dataset(store, isolate_documents=False)))
    assert together["labels"] == [[A, B, E, C, E, X, X]]


def test_documents_are_told_apart_by_stored_starts_not_by_eos(tmp_path):
    documents = [[1, 2, 3, 4], [5, E, E, 6, E, 7, E], [8, 9, E]]
    store = store_of(tmp_path / "s", [{"input_ids": ids} for ids in documents], seq_len=20)
    batch = first(HDF5Dataset(store, varlen=True))
    found = batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
    assert [
        piece.tolist()[: len(ids)] for piece, ids in zip(found, documents, strict=True)
    ] == documents


def test_preference_pairs_have_both_sides_in_both_styles(tmp_path):
    store = store_of(tmp_path / "s", [{"prompt": "ab", "chosen": "cd", "rejected": "f"}], seq_len=6)
    assert lists(HDF5Dataset(store)[0]) == {
        "chosen_input_ids": [A, B, C, D, E, E],
        "chosen_attention_mask": [1, 1, 1, 1, 1, 0],
        "chosen_labels": [X, X, C, D, E, X],
        "rejected_input_ids": [A, B, F, E, E, E],
        "rejected_attention_mask": [1, 1, 1, 1, 0, 0],
        "rejected_labels": [X, X, F, E, X, X],
    }
    shifted = lists(first(HDF5Dataset(store, "shifted"), trim_padding=True))
    assert shifted["chosen_shift_labels"] == [[X, C, D, E, X]]
    assert shifted["rejected_shift_labels"] == [[X, F, E, X, X]]


def test_a_class_is_one_label(tmp_path):
    records = [{"text": "ab", "label": 1}, {"text": "c", "label": 0}]
    batch = lists(first(HDF5Dataset(store_of(tmp_path / "s", records)), trim_padding=True))
    assert batch["labels"] == [1, 0]
    assert [ids[:2] for ids in batch["input_ids"]] == [[A, B], [C, E]]
    assert batch["attention_mask"][1][-2:] == [1, 0]


def test_the_two_sides_of_seq2seq_are_trimmed_apart(tmp_path):
    records = [{"source": "abcd", "target": "f"}, {"source": "a", "target": "gh"}]
    batch = lists(first(HDF5Dataset(store_of(tmp_path / "s", records)), trim_padding=True))
    assert batch["input_ids"] == [[A, B, C, D], [A, E, E, E]]
    assert batch["labels"] == [[F, E, X], [G, H, E]]


def test_own_fields_keep_bytes_and_floats_and_widen_other_integers(tmp_path):
    fields = {"ids": ("int16", (2,)), "labels": ("uint8", ()), "weight": ("float32", ())}
    with h5store.Writer(tmp_path, fields) as writer:
        writer.add({"ids": [1, 2], "labels": 3, "weight": 0.5})
    dataset = HDF5Dataset(tmp_path)
    assert [v.dtype for v in first(dataset).values()] == [torch.int64, torch.uint8, torch.float32]
    with pytest.raises(UsageError, match="what is padding"):
        first(dataset, trim_padding=True)
    with pytest.raises(UsageError, match="with_index"):  # a byte cannot be -100
        list(evaluation_loader(dataset, 1, rank=1, world_size=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"style": "other"}, "'hf' or 'shifted' or 'mlm'"),
        ({"style": "mlm"}, "mask token"),
        ({"varlen": True, "isolate_documents": False}, "cannot be False"),
        ({"mlm_probability": 0}, "between 0 and 1"),
    ],
)
def test_styles_that_a_store_cannot_give_are_refused(packed, options, message):
    with pytest.raises(UsageError, match=message):
        HDF5Dataset(packed, **options)


def test_both_styles_give_the_next_token_loss(tmp_path):
    store, model = store_of(tmp_path / "s", ["some text", "more"], packing="none"), llama()
    batch, shifted = first(HDF5Dataset(store)), first(HDF5Dataset(store, "shifted"))
    losses = []
    for text in (b"some text", b"more"):
        ids = torch.tensor([*text, E])
        losses.append(cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"))
    torch.testing.assert_close(model(**batch).loss, torch.cat(losses).mean())
    logits = model(shifted["input_ids"]).logits.transpose(1, 2)
    torch.testing.assert_close(cross_entropy(logits, shifted["shift_labels"]), model(**batch).loss)


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("trim", [False, True])
def test_packed_rows_give_the_loss_of_their_documents_apart(packed, tmp_path, varlen, trim):
    apart = store_of(tmp_path / "s", TEXTS, seq_len=24, packing="none")
    batch, model = first(HDF5Dataset(packed, varlen=varlen), trim_padding=trim), llama()
    torch.testing.assert_close(model(**batch).loss, model(**first(HDF5Dataset(apart))).loss)


@pytest.mark.parametrize("workers", [0, 1])
def test_varlen_equals_transformers_flattening_collator(packed, workers):
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = collator([{"input_ids": ids} for ids in documents(packed)])
    batch = first(HDF5Dataset(packed, varlen=True), num_workers=workers)
    assert not batch.pop("use_cache")
    torch.testing.assert_close(batch, expected)


@pytest.mark.parametrize("style", ["hf", "shifted"])
def test_trimming_cuts_each_batch_to_its_longest_row(tmp_path, style):
    store = store_of(tmp_path / "s", ["a", "abc", "abcdfgh", "ab"], packing="none")
    dataset = HDF5Dataset(store, style)
    for source in (dataset, dataset.with_transform(dict)):
        trimmed = RestartableDataLoader(source, 2, trim_padding=True)
        for short, whole, width in zip(trimmed, DataLoader(dataset, 2), [4, 8], strict=True):
            torch.testing.assert_close(short, {name: v[:, :width] for name, v in whole.items()})


class TestMasking:
    @pytest.fixture(scope="class")
    @staticmethod
    def store(tmp_path_factory):
        texts = ["the quick brown fox jumps over a lazy dog " * 12] * 300 + ["hi"] * 20
        tokenizer, folder = (
            pretrained("google-bert/bert-base-uncased"),
            tmp_path_factory.mktemp("m"),
        )
        return store_of(folder / "s", texts, tokenizer=tokenizer, seq_len=128, packing="none")

    @pytest.mark.parametrize("chance", [0.15, 0.4])
    def test_rates_are_berts(self, store, chance):
        plain, batch = (
            first(HDF5Dataset(store)),
            first(HDF5Dataset(store, "mlm", mlm_probability=chance)),
        )
        ids, chosen = plain["input_ids"], batch["labels"] != X
        words = ~torch.isin(ids, torch.tensor([0, 101, 102]))
        assert chosen.any(dim=1).all() and not chosen[~words].any()
        assert torch.equal(torch.where(chosen, batch["labels"], batch["input_ids"]), ids)
        assert torch.equal(batch["attention_mask"], plain["attention_mask"])
        assert chosen[words].double().mean() == pytest.approx(chance, abs=0.01)
        shown = batch["input_ids"][chosen]
        assert (shown == 103).double().mean() == pytest.approx(0.8, abs=0.02)
        assert (shown == ids[chosen]).double().mean() == pytest.approx(0.1, abs=0.02)

    def test_masks_follow_the_seed_and_the_position_alone(self, store):
        def epochs(size, **options):
            loader = RestartableDataLoader(HDF5Dataset(store, "mlm")[:12], size, **options)
            return [np.concatenate([batch["input_ids"] for batch in loader]) for _ in range(2)]

        one, two = epochs(4)
        assert np.array_equal([one, two], epochs(3, num_workers=1))
        assert (one != two).any(axis=1).all()
        assert (one != epochs(4, seed=1)[0]).any(axis=1).all()
