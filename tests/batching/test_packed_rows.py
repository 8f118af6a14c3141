"""What a real model and a running job get from documents that are packed as they load."""

import json

import pytest
import torch
from made import store_of
from transformers import AutoConfig, AutoModelForCausalLM

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader

PAIRS = [(f"{'q' * (n % 5 + 1)}{n}? ", "abcdefghi"[n % 3 : n % 7 + 3]) for n in range(14)]
RECORDS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("packed") / "s", RECORDS, seq_len=None, workers=1)


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=257, initializer_range=0.5, **sizes | heads)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def total_loss(model, batches):
    with torch.no_grad():
        return sum(model(**batch, num_items_in_batch=1).loss.item() for batch in batches)


def alone(pairs):
    for prompt, answer in pairs:
        targets = [*answer.encode(), 256]
        yield {
            "input_ids": torch.tensor([[*prompt.encode(), *targets]]),
            "labels": torch.tensor([[-100] * len(prompt) + targets]),
        }


@pytest.mark.parametrize(
    ("packing", "varlen"), [("best-fit", False), ("best-fit", True), ("none", False)]
)
def test_the_loss_on_packed_rows_is_that_of_the_documents_alone(store, model, packing, varlen):
    rows = HDF5Dataset(store, varlen=varlen).pack(48, packing, seed=1)
    assert (len(rows) < len(PAIRS) / 2) == (packing == "best-fit")
    loss = total_loss(model, RestartableDataLoader(rows, 2))
    assert loss == pytest.approx(total_loss(model, alone(PAIRS)), rel=1e-5)

    fewer = rows.without(store.origin(3) + store.origin(8))
    others = [pair for number, pair in enumerate(PAIRS) if number not in (3, 8)]
    loss = total_loss(model, RestartableDataLoader(fewer, 2))
    assert loss == pytest.approx(total_loss(model, alone(others)), rel=1e-5)


def test_that_loss_differs_where_documents_see_each_other(store, model):
    rows = HDF5Dataset(store, isolate_documents=False).pack(48, "best-fit")
    loss = total_loss(model, RestartableDataLoader(rows, 2))
    assert loss != pytest.approx(total_loss(model, alone(PAIRS)), rel=1e-4)


def test_packed_rows_mix_with_stored_ones_and_are_traced_from_the_state_alone(store, tmp_path):
    stored = store_of(tmp_path / "rows", RECORDS[:8], seq_len=48, packing="best-fit", workers=1)
    packed = HDF5Dataset(store).where("tokens > 9").pack(48, "best-fit", seed=2)
    mixture = Mixture({"packed": packed, "stored": HDF5Dataset(stored)}, {"packed": 1, "stored": 1})
    loader = RestartableDataLoader(mixture, 4, shuffle=True)
    batch = next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    samples = h5store.trace(state, [store.path, stored.path], 0)
    assert {sample["source"] for sample in samples} == {"packed", "stored"}
    for sample, ids in zip(samples, batch["input_ids"].tolist(), strict=True):
        text = "".join("".join(PAIRS[line - 1]) for _, line in sample["origins"])
        assert bytes(token for token in ids if token < 256).decode() == text
