"""A model that the probe cannot call needs the user's word, and one that leaks is refused."""

import pytest
import torch
import transformers
from made import store_of
from tiny_models import TEXTS

from h5store import UsageError
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.loaders.lightning import RestartableCallback

lightning = pytest.importorskip("lightning")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    store = store_of(tmp_path_factory.mktemp("documents") / "store", TEXTS, seq_len=None)
    return HDF5Dataset(store).pack(16, "best-fit")


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(257, 257)


class OtherNames(Table):
    def forward(self, tokens, positions):
        return self.embed(tokens)


class OwnMask(Table):
    def forward(self, input_ids, block_mask):
        return self.embed(input_ids)


class AlwaysLoss(Table):
    leak = 0.0

    def forward(self, input_ids, labels):
        logits = self.embed(input_ids)
        logits = logits + self.leak * logits.cumsum(1)
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


class NoForward(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(257, 4)

    def training_step(self, batch):
        return self.embed(batch["input_ids"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("model_class", [Table, OtherNames, OwnMask])
def test_a_model_that_the_users_code_calls_needs_the_users_word(packed, model_class):
    with pytest.raises(UsageError, match=r'cannot be checked.*checked=\["isolation"\]'):
        packed.for_model(model_class())
    with pytest.raises(UsageError, match="checked may name isolation"):
        packed.for_model(model_class(), checked=["isolated"])
    adapted = packed.for_model(model_class(), checked=["isolation"])
    assert torch.equal(
        RestartableDataLoader(adapted, 2).peek()["input_ids"],
        RestartableDataLoader(packed, 2).peek()["input_ids"],
    )


def test_a_model_that_needs_labels_is_checked(packed):
    model = AlwaysLoss()
    assert model(**RestartableDataLoader(packed.for_model(model), 2).peek())["loss"].isfinite()
    model.leak = 0.1
    with pytest.raises(UsageError, match="see each other"):
        packed.for_model(model)


def test_a_lightning_module_without_forward_trains_on_packed_rows(packed):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, callbacks=[RestartableCallback()], **quiet)
    module = NoForward()
    with pytest.raises(UsageError, match="takes no input_ids"):
        trainer.fit(module, RestartableDataLoader(packed, 2))
    trainer.fit(module, RestartableDataLoader(packed.for_model(module, checked=["isolation"]), 2))
    assert trainer.global_step == 1


def tiny_t5():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=257, **sizes))


def test_packed_rows_are_refused_for_an_encoder_decoder(packed):
    with pytest.raises(UsageError, match=r"encoder-decoder.*its own row"):
        packed.for_model(tiny_t5())


def test_an_encoder_decoder_refuses_labels_that_repeat_its_input(tmp_path):
    def first_batch(name, record, task, **options):
        store = store_of(tmp_path / name, [record], seq_len=None, task=task)
        return RestartableDataLoader(HDF5Dataset(store).for_model(tiny_t5(), **options), 1).peek()

    record = {"prompt": "abc", "completion": "xyz"}
    with pytest.raises(UsageError, match=r"learn to copy.*--task seq2seq"):
        first_batch("causal", record, "completion")
    assert first_batch("advised", record, "seq2seq")["labels"][0, :3].tolist() == list(b"xyz")
    assert "labels" in first_batch("meant", record, "completion", checked=["labels"])
    same = first_batch("untranslatable", {"prompt": "OK", "completion": "OK"}, "seq2seq")
    assert same["labels"][0, :2].tolist() == list(b"OK")
