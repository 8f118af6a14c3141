"""Datasets and samplers in torch's own DataLoader are right, or refused."""

import pickle

import pytest
import torch
from made import numbers, store_of
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from transformers import LlamaConfig, LlamaForCausalLM, data

import h5store
from h5store.loaders import (
    HDF5Dataset,
    Mixture,
    RestartableDataLoader,
    ResumableSampler,
    evaluation_loader,
)

TEXTS = ["one", "three", "eleven", "six", "sixteen", "two"]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, num_hidden_layers=1, initializer_range=1.0, **sizes)
    return LlamaForCausalLM(config).eval()


@pytest.fixture(params=["stored", "packed"])
def rows(request, tmp_path):
    if request.param == "stored":
        return HDF5Dataset(store_of(tmp_path / "rows", TEXTS, packing="best-fit"))
    return HDF5Dataset(store_of(tmp_path / "docs", TEXTS, seq_len=None)).pack(16, "best-fit")


def by_hand(samples):
    return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}


class Copying:
    """A user's wrapper, which makes new dicts."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {**self.rows[index]}


BATCHES = {
    "wrapped": lambda rows: next(iter(DataLoader(Copying(rows), 9))),
    "wrapped, in ours": lambda rows: next(iter(RestartableDataLoader(Copying(rows), 9))),
    "wrapped, evaluated": lambda rows: next(iter(evaluation_loader(Copying(rows), 9))),
    "wrapped, mixed": lambda rows: RestartableDataLoader(Mixture({"a": Copying(rows)}), 9).peek(),
    "default": lambda rows: next(iter(DataLoader(rows, 9))),
    "workers": lambda rows: next(iter(DataLoader(rows, 9, num_workers=1))),
    "subset": lambda rows: next(iter(DataLoader(Subset(rows, range(len(rows))), 9))),
    "concat": lambda rows: next(iter(DataLoader(ConcatDataset([rows[:1], rows[1:]]), 9))),
    "called": lambda rows: default_collate([rows[n] for n in range(len(rows))]),
    "by hand": lambda rows: next(iter(DataLoader(rows, 9, collate_fn=by_hand))),
    "transformers": lambda rows: next(
        iter(DataLoader(rows, 9, collate_fn=data.default_data_collator))
    ),
    "in ours": lambda rows: RestartableDataLoader(rows, 9, collate_fn=by_hand).peek(),
}


@pytest.mark.parametrize("way", BATCHES)
def test_packed_documents_stay_apart_under_any_collator_that_keeps_positions(rows, model, way):
    batch, alone = BATCHES[way](rows), [torch.tensor([[*text.encode(), 256]]) for text in TEXTS]
    total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in alone)
    torch.testing.assert_close(model(**batch).loss, total / len("".join(TEXTS)))
    starts = (batch["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
    assert batch["cu_seq_lens_q"].tolist() == [*starts, batch["input_ids"].numel()]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: ConcatDataset([rows, rows])])
@pytest.mark.parametrize("loader", [DataLoader, RestartableDataLoader])
def test_a_collator_that_loses_the_boundaries_is_refused_however_it_is_wrapped(rows, wrap, loader):
    flatten = data.DataCollatorWithFlattening()
    for collate in [
        lambda samples: flatten([{"input_ids": one["input_ids"].tolist()} for one in samples]),
        lambda samples: by_hand(samples) | {"attention_mask": torch.ones(len(samples), 16)},
        lambda samples: {"input_ids": by_hand(samples)["input_ids"]},
        lambda samples: rows.collate(samples) | {"attention_mask": torch.ones(len(samples), 16)},
        lambda samples: {k: v for k, v in rows.collate(samples).items() if k != "position_ids"},
    ]:
        with pytest.raises(h5store.UsageError, match="would attend to each other"):
            next(iter(loader(wrap(rows), 2, collate_fn=collate)))


def test_a_transform_that_adds_a_mask_is_refused(rows):
    masked = rows.with_transform(lambda row: row | {"attention_mask": row["input_ids"] != 256})
    with pytest.raises(h5store.UsageError, match="would attend to each other"):
        RestartableDataLoader(masked, 2).peek()


def test_the_boundaries_follow_a_collator_that_cuts_a_finished_batch(rows):
    def cut(samples):
        batch = rows.collate(samples)
        return batch | {name: batch[name][:, :10] for name in samples[0]}

    batch = RestartableDataLoader(rows, 2, collate_fn=cut).peek()
    starts = (batch["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
    assert batch["cu_seq_lens_q"].tolist() == [*starts, 20]


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (lambda ids: {"long": 1} if len(ids) > 4 else {}, r"Only some samples .* \['long'\]"),
        (lambda ids: {"rest": ids[1:]}, "make no batch"),
    ],
)
def test_samples_that_make_no_batch_are_refused(tmp_path, added, message):
    documents = HDF5Dataset(store_of(tmp_path / "docs", TEXTS, seq_len=None))
    changed = documents.with_transform(lambda one: one | added(one["input_ids"]))
    with pytest.raises(h5store.UsageError, match=message):
        RestartableDataLoader(changed, 6).peek()


def test_a_sample_is_saved_as_a_plain_dict(rows):
    assert type(pickle.loads(pickle.dumps(rows[0]))) is dict


def test_a_sampler_with_a_cursor_is_refused_where_workers_would_run_ahead_of_it():
    sampler = ResumableSampler(range(20), 2)
    with pytest.raises(h5store.UsageError, match="asks its sampler ahead"):
        next(iter(DataLoader(range(20), batch_sampler=sampler, num_workers=1)))
    next(iter(DataLoader(range(20), batch_sampler=sampler)))
    assert sampler.step == 1


def test_a_mixture_is_refused_where_every_epoch_would_miss_the_same_samples(tmp_path):
    sources = {"a": numbers(tmp_path / "a", 80), "b": numbers(tmp_path / "b", 10, start=80)}
    with pytest.raises(h5store.UsageError, match="same 45 of the 80 samples of 'a'"):
        list(DataLoader(Mixture(sources, {"a": 1, "b": 1}), 10, shuffle=True))
    with pytest.raises(h5store.UsageError, match="same 45 of the 80 samples of 'a'"):
        RestartableDataLoader(Subset(Mixture(sources, {"a": 1, "b": 1}), range(85)), 10)
    [whole] = DataLoader(Mixture(sources), 90, shuffle=True)
    assert sorted(whole["value"].tolist()) == list(range(90))


def test_the_default_collator_pads_documents_as_the_dataset_does(tmp_path):
    documents = HDF5Dataset(store_of(tmp_path / "docs", TEXTS, seq_len=None))
    expected = RestartableDataLoader(documents, 6).peek()
    for dataset in documents, ConcatDataset([documents[:1], Subset(documents, range(1, 6))]):
        torch.testing.assert_close(next(iter(DataLoader(dataset, 6))), expected)
