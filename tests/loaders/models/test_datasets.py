import gc
import pickle
import weakref

import pytest
import torch
import transformers
from made import store_of
from tiny_models import TEXTS, tiny

import h5store
from h5store.loaders import (
    HDF5Dataset,
    Mixture,
    RestartableDataLoader,
    calibration_loader,
    evaluation_loader,
)
from h5store.loaders.models.choosing import adapt_loader


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    return HDF5Dataset(store_of(folder / "store", TEXTS * 3, seq_len=None))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return HDF5Dataset(store_of(folder / "store", TEXTS * 3, packing="best-fit"))


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(257, 4)

    def forward(self, input_ids, position_ids, labels=None):
        return self.embed(input_ids)


@pytest.fixture
def model():
    """Its batches can be told by the `use_cache` that it does not take."""
    return torch.nn.DataParallel(Own())


def is_adapted(batch):
    return "position_ids" in batch and "use_cache" not in batch


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def same(sample):
    return sample


@pytest.mark.parametrize("mixed", [False, True])
def test_order_fingerprint_and_state_stay(rows, model, mixed):
    dataset = Mixture({"a": rows[:5], "b": rows[5:]}, {"a": 1, "b": 3}) if mixed else rows
    adapted = dataset.for_model(model)
    assert adapted.fingerprint == dataset.fingerprint
    plain, resumed = (RestartableDataLoader(one, 2, shuffle=True) for one in (dataset, adapted))
    assert not is_adapted(next(iter(plain)))
    resumed.load_state_dict(plain.state_dict())
    batches = list(resumed)
    assert ids(batches) == ids(plain)
    assert all(map(is_adapted, batches))


@pytest.mark.parametrize("transform", [False, True])
def test_workers_give_the_same_batches(rows, model, transform):
    dataset = rows.for_model(model)
    dataset = dataset.with_transform(same) if transform else dataset
    batches = list(RestartableDataLoader(dataset, 2, num_workers=1))
    torch.testing.assert_close(batches, list(RestartableDataLoader(dataset, 2)))
    assert all(map(is_adapted, batches))


def test_the_dataset_holds_no_model(rows):
    model = tiny("llama")
    dataset, alive = rows.for_model(torch.nn.DataParallel(model)), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    copy = pickle.loads(pickle.dumps(dataset))
    assert copy.collate([copy[0], copy[1]])["use_cache"] is False


def test_the_last_step_follows_every_view(documents, rows, model):
    adapted = rows.for_model(model)
    views = [
        adapted[2:],
        adapted.split({"train": 0.5, "test": 0.5})["test"],
        adapted + rows,
        rows + adapted,
        adapted.without(adapted.origin(0)[:1]),
        documents.for_model(model).where("tokens > 3").pack(16, "best-fit"),
        Mixture({"a": rows, "b": adapted}),
        Mixture({"a": rows}).for_model(model).with_transform(same),
    ]
    assert [is_adapted(RestartableDataLoader(view, 2).peek()) for view in views] == [True] * 8
    mixture = Mixture({"a": rows, "b": rows[1:]}).for_model(model)
    for dataset in (adapted, mixture):
        assert all(map(is_adapted, calibration_loader(dataset, num_samples=4, batch_size=2)))


def test_a_collate_fn_may_or_may_not_use_the_datasets(rows, model):
    adapted = rows.for_model(model)
    wanted = RestartableDataLoader(adapted, 2).peek()
    for collate_fn in (rows.collate, lambda samples: adapted.collate(samples)):
        batch = RestartableDataLoader(adapted, 2, collate_fn=collate_fn).peek()
        torch.testing.assert_close(batch, wanted)
    assert RestartableDataLoader(adapted, 2, collate_fn=len).peek() == 2


def test_a_stock_loader_gives_the_models_batches(rows, model):
    adapted = rows.for_model(model)
    assert all(map(is_adapted, torch.utils.data.DataLoader(adapted, 2, collate_fn=adapted.collate)))
    assert all(map(is_adapted, torch.utils.data.DataLoader(adapted, 2)))


def test_a_loader_of_a_wrapped_dataset_is_adapted_through_its_collate(rows, model):
    subset = torch.utils.data.Subset(rows, [3, 1])
    loader = RestartableDataLoader(subset, 2, collate_fn=rows.collate)
    adapt_loader(loader, model)
    assert is_adapted(loader.peek())


@pytest.mark.parametrize("make", [RestartableDataLoader, evaluation_loader])
def test_a_trainer_looks_inside_torchs_wrappers(rows, model, make):
    part, _ = torch.utils.data.random_split(torch.utils.data.ConcatDataset([rows, rows]), [0.5] * 2)
    loader = make(part, 2)
    adapt_loader(loader, model)
    assert is_adapted(next(iter(loader)))
    assert not is_adapted(next(iter(make(part, 2))))
    with pytest.raises(h5store.UsageError, match="see each other"):
        adapt_loader(make(part, 2), tiny("bloom"))


def test_packed_rows_are_refused_for_a_model_whose_positions_do_not_start_at_zero(rows):
    with pytest.raises(h5store.UsageError, match="counts positions from its pad token"):
        rows.for_model(tiny("roberta", is_decoder=True, pad_token_id=1))


def test_a_decoder_classifies_by_the_last_real_token_whatever_its_pad_token(tmp_path):
    records = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    texts = HDF5Dataset(store_of(tmp_path / "s", records, seq_len=None, task="classification"))
    model = tiny("llama", auto=transformers.AutoModelForSequenceClassification, pad_token_id=0)
    alone = torch.cat([model(texts[n]["input_ids"][None]).logits for n in range(4)])
    batch = RestartableDataLoader(texts.for_model(model), 4).peek()
    torch.testing.assert_close(model(**batch).logits, alone, atol=1e-4, rtol=1e-4)


def test_a_masked_language_model_is_refused_tokens_that_nothing_has_masked(documents):
    def masking(samples):
        batch = documents.collate(samples)
        return batch | {"input_ids": batch["input_ids"].index_fill(1, torch.tensor(1), 0)}

    adapted = documents.for_model(tiny("bert", auto=transformers.AutoModelForMaskedLM))
    with pytest.raises(h5store.UsageError, match="style='mlm'"):
        RestartableDataLoader(adapted, 4).peek()
    assert "labels" in RestartableDataLoader(adapted, 4, collate_fn=masking).peek()


def test_a_causal_model_is_refused_the_targets_of_seq2seq(tmp_path):
    records = [{"prompt": "question", "completion": "answer"}]
    rows = HDF5Dataset(store_of(tmp_path / "s", records, task="seq2seq"))
    with pytest.raises(h5store.UsageError, match="predicts each next token"):
        rows.for_model(tiny("llama"))
    assert len(rows.for_model(tiny("llama"), checked=["labels"])) == 1


def test_a_second_call_replaces_the_first(rows, model):
    other = rows.for_model(model).for_model(tiny("llama"))
    assert not is_adapted(RestartableDataLoader(other, 2).peek())
    with pytest.raises(h5store.UsageError, match="different models"):
        other + rows.for_model(model)
    with pytest.raises(h5store.UsageError, match="different models"):
        Mixture({"a": other, "b": rows.for_model(model)})


def test_a_running_loader_is_adapted_where_it_stands(rows, model):
    wanted = ids(RestartableDataLoader(rows, 2, shuffle=True))
    loader = RestartableDataLoader(rows, 2, shuffle=True, num_workers=1, persistent_workers=True)
    next(iter(loader))
    adapt_loader(loader, model)
    batches = list(loader)
    assert ids(batches) == wanted[1:]
    assert all(map(is_adapted, batches))

    evaluation = evaluation_loader(rows, 2, trim_padding=True)
    wanted = ids(evaluation)
    adapt_loader(evaluation, model)
    assert ids(evaluation) == wanted
    assert all(map(is_adapted, evaluation))
