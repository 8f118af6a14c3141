import numpy as np
import pytest
import torch
from made import store_of
from torch.nn.functional import cross_entropy
from training import llama
from zoo import CAUSAL, VSL, counting, folder_of, llava_folder, shard

import h5store
from h5store import UsageError
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, evaluation_loader
from h5store.modelzoo import import_store

X, E = -100, 256
# Two documents, [1, 2, E] and [3, 4, E]. The second one's EOS is only among the labels.
PACKED = [
    [1, 2, E, 3, 4, E, E, E],
    [1, 1, 1, 1, 1, 0, 0, 0],
    [2, E, 3, 4, E, E, E, E],
    [2, 1, 0, 1, 0, 0, 0, 0],
    [0, 1, 2, 0, 1, 0, 0, 0],
]


def first(dataset, **options):
    return next(iter(RestartableDataLoader(dataset, len(dataset), **options)))


def lists(sample):
    return {name: np.asarray(values).tolist() for name, values in sample.items()}


def real(zoo_samples, kind, style, **options):
    """Return a folder as one batch, and each side's prefix, inputs, loss mask and labels."""
    folder = zoo_samples / kind
    data = torch.from_numpy(np.load(folder / "expected.npz")["data"]).long()
    if kind == "corpus":
        data = torch.stack([data[:, :-1], torch.ones_like(data[:, 1:]), data[:, 1:]], 1)
        options["seq_len"] = 64
    batch = first(HDF5Dataset(folder, style, image_processor=False, **options))
    prefixes = ["chosen_", "rejected_"] if kind == "dpo" else [""]
    return batch, data, [(p, *data[:, 3 * n : 3 * n + 3].unbind(1)) for n, p in enumerate(prefixes)]


KINDS = ["pretrain", "finetune", "chat", "vsl_pretrain", "vsl_finetune", "dpo", "llava", "corpus"]


@pytest.mark.parametrize("kind", KINDS)
def test_shifted_batches_of_sample_shards_keep_every_stored_target(zoo_samples, kind):
    batch, data, sides = real(zoo_samples, kind, "shifted")
    for prefix, ids, mask, labels in sides:
        assert torch.equal(batch[f"{prefix}input_ids"], ids)
        assert torch.equal(batch[f"{prefix}loss_mask"], mask)
        assert torch.equal(batch[f"{prefix}shift_labels"], labels.where(mask == 1, X))
    if kind.startswith("vsl"):
        inside = data[:, 3] + data[:, 4] > 0
        assert torch.equal(batch["position_ids"][inside], data[:, 4][inside])


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_loss_on_sample_shards_equals_a_direct_one(zoo_samples, kind):
    batch, data, sides = real(zoo_samples, kind, "hf")
    model = llama(initializer_range=0.5)

    def small(ids):
        return ids.where(ids < 0, ids % 257)

    for prefix, ids, mask, labels in sides:
        mask[:, -1], allowed = 0, None
        if kind.startswith("vsl"):
            mask[:, :-1][(data[:, 3, :-1] == 0) & (data[:, 3, 1:] > 0)] = 0  # the next document's
            distance = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
            allowed = ((distance >= 0) & (distance <= data[:, None, 3]))[:, None]
        logits = model(small(ids), attention_mask=allowed).logits
        direct = cross_entropy(logits[mask == 1], small(labels)[mask == 1])
        own = {n.removeprefix(prefix): v for n, v in batch.items() if n.startswith(prefix)}
        own |= {name: small(own[name]) for name in ("input_ids", "labels")}
        assert (own["labels"] != X).sum() == mask.sum()
        torch.testing.assert_close(model(**own).loss, direct)


def test_sample_masked_shards_get_their_labels_in_place(zoo_samples):
    expected = np.load(zoo_samples / "mlm/expected.npz")
    batch = first(HDF5Dataset(zoo_samples / "mlm"))
    assert np.array_equal(
        np.stack([batch["input_ids"], batch["attention_mask"]], 1), expected["data"]
    )
    for labels, (ids, places, weights) in zip(batch["labels"], expected["labels"], strict=True):
        found = {place: label for place, label in enumerate(labels.tolist()) if label != X}
        assert found == dict(zip(places[weights == 1], ids[weights == 1], strict=True))


def test_masked_shards_without_gathering_have_whole_rows_of_labels(tmp_path):
    shard(tmp_path / "a.h5", data=[[[1, 103, 2, 0], [1, 1, 1, 0]]], labels=[[[X, 7, X, X]]])
    batch = first(HDF5Dataset(tmp_path, features=CAUSAL), trim_padding=True)
    assert lists(batch) == {
        "input_ids": [[1, 103, 2]],
        "attention_mask": [[1, 1, 1]],
        "labels": [[X, 7, X]],
    }


@pytest.mark.parametrize("how", ["named", "unnamed", "inverted"])
def test_the_loss_mask_is_not_attention_and_the_last_target_becomes_a_token(tmp_path, how):
    mask = [1, 0, 0, 1, 1] if how == "inverted" else [0, 1, 1, 0, 0]
    data = [[[1, 2, 3, 9, 9], mask, [2, 3, E, 9, 9]]]
    settings = {"pad_id": 9, "inverted_mask": how == "inverted"}
    folder_of(tmp_path, data, None if how == "unnamed" else CAUSAL, processing=settings)
    assert lists(HDF5Dataset(tmp_path, features=CAUSAL)[0]) == {
        "input_ids": [1, 2, 3, E, 9],
        "attention_mask": [1, 1, 1, 1, 0],
        "labels": [X, X, 3, E, X],
    }


@pytest.mark.parametrize("all_ones", [False, True])
def test_variable_length_rows_are_isolated(tmp_path, all_ones):
    data = np.array([PACKED])
    data[:, 1] |= all_ones  # what an inverted mask comes to in pretraining
    settings = {"processing": {"inverted_mask": all_ones}, "setup": {"mode": "pretraining"}}
    folder_of(tmp_path, data, VSL, **settings)
    assert lists(first(HDF5Dataset(tmp_path))) == {
        "input_ids": [PACKED[0]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 0, 1]],
        "labels": [[X, 2, E, X, 4, E, X, X]],
        "cu_seq_lens_q": [0, 3, 6, 8],
        "cu_seq_lens_k": [0, 3, 6, 8],
        **dict.fromkeys(["max_length_q", "max_length_k"], 3),
        "use_cache": False,
    }
    assert HDF5Dataset(tmp_path, "shifted")[0]["shift_labels"].tolist() == [2, E, 3, 4, E, X, X, X]
    together = HDF5Dataset(tmp_path, isolate_documents=False)[0]
    assert together["labels"].tolist() == [X, 2, E, 3, 4, E, X, X]


def test_trimming_and_varlen_keep_the_last_target(tmp_path):
    folder_of(tmp_path, [PACKED] * 2, VSL)
    assert first(HDF5Dataset(tmp_path), trim_padding=True)["labels"][1].tolist()[-2:] == [4, E]
    batch = first(HDF5Dataset(tmp_path, varlen=True))
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 6, 9, 12]
    assert batch["labels"].tolist() == [[X, 2, E, X, 4, E] * 2]


def test_image_shards_without_image_settings_are_refused_and_unmask_their_text(tmp_path):
    with pytest.raises(h5store.UsageError, match="would train without them"):
        HDF5Dataset(llava_folder(tmp_path, [[]], width=6))
    sample = HDF5Dataset(tmp_path, image_processor=False)[0]
    assert sample["attention_mask"].tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("style", ["hf", "shifted"])
def test_an_imported_store_and_workers_give_the_same_batches(tmp_path, style):
    folder = folder_of(tmp_path / "zoo", counting(30), shard_rows=7)

    def batches(path, workers):
        dataset = HDF5Dataset(path, style).subset("0.1-0.9")
        dataset[0]  # so that the workers inherit an open file
        return list(RestartableDataLoader(dataset, 5, shuffle=True, num_workers=workers))

    expected = batches(import_store(folder, tmp_path / "store"), 0)
    torch.testing.assert_close([batches(folder, 0), batches(folder, 2)], [expected] * 2)


def test_shards_mix_with_each_other_and_with_native_stores(tmp_path):
    shard(tmp_path / "corpus/a.h5", data=np.arange(9))
    sources = {
        "packed": folder_of(tmp_path / "a", [PACKED], VSL),
        "plain": folder_of(tmp_path / "b", counting(1, start=20)),
        "corpus": HDF5Dataset(tmp_path / "corpus", seq_len=8),
        "native": store_of(tmp_path / "s", ["ab"], seq_len=8),
    }
    assert sorted(first(Mixture(sources))["labels"][:, :3].tolist()) == [
        [X, 1, 2],
        [X, 2, E],
        [X, 21, 22],
        [X, 98, E],
    ]
    with pytest.raises(UsageError, match="cannot be mixed"):
        Mixture(sources | {"wide": store_of(tmp_path / "wide", ["ab"], seq_len=9)})


@pytest.mark.parametrize("style", ["hf", "shifted"])
def test_evaluation_filler_has_no_targets(tmp_path, style):
    dataset = HDF5Dataset(folder_of(tmp_path, counting(3)), style)
    [batch] = evaluation_loader(dataset, 2, rank=1, world_size=2)
    labels = batch["labels" if style == "hf" else "shift_labels"]
    assert (labels != X).any(dim=1).tolist() == [True, False]


def test_features_of_unknown_meaning_load_only_as_they_are(tmp_path):
    folder_of(tmp_path, counting(2), ["input_ids", "attention_mask", "token_type_ids"])
    with pytest.raises(UsageError, match="cannot tell what"):
        HDF5Dataset(tmp_path)
    assert first(h5store.open(tmp_path))["token_type_ids"][:, 0].tolist() == [1, 2]
