import copy
import random

import numpy as np
import pytest
import torch
from made import store_of
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, check_isolation


def tiny(kind, maker=AutoModelForCausalLM, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind in ("llama", "mixtral"):
        sizes |= {"intermediate_size": 16, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return maker.from_config(AutoConfig.for_model(kind, vocab_size=257, **sizes), **options)


def packed_batch(folder, texts, **options):
    store = store_of(folder, texts, packing="best-fit")
    return next(iter(RestartableDataLoader(HDF5Dataset(store, **options))))


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_packed_document_gives_the_logits_that_it_gives_alone(tmp_path, attention, varlen):
    model = tiny("llama", attn_implementation=attention)
    alone = model(torch.tensor([[*b"bee", 256]])).logits
    for first in ("apple", "other"):
        batch = packed_batch(tmp_path / first, [first, "bee"], varlen=varlen)
        assert batch["labels"][0, 5:8].tolist() == [256, -100, ord("e")]
        torch.testing.assert_close(model(**batch).logits[:, 6:10], alone, atol=1e-5, rtol=0)


def test_varlen_gives_the_boundaries_that_flash_and_linear_attention_take(tmp_path):
    store = store_of(tmp_path / "store", ["ab", "c", "def"], packing="none")
    [batch] = RestartableDataLoader(HDF5Dataset(store, varlen=True), 3)
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 5, 9]
    assert batch["seq_idx"].tolist() == [[0, 0, 0, 1, 1, 2, 2, 2, 2]]
    assert batch["max_length_q"] == batch["max_length_k"] == 4


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
class TestRealModels:
    @pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
    def test_these_pass(self, kind, dtype, varlen):
        check_isolation(tiny(kind, dtype=dtype), varlen=varlen)

    @pytest.mark.parametrize("kind", ["bloom", "mpt"])
    def test_these_fail(self, kind, dtype, varlen):
        with pytest.raises(h5store.UsageError, match="see each other"):
            check_isolation(tiny(kind, dtype=dtype), varlen=varlen)


def test_a_model_without_a_head_is_checked_by_its_hidden_states():
    check_isolation(tiny("llama", AutoModel))


class Own(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.embed, self.function = torch.nn.Embedding(50, 4), forward

    def forward(self, input_ids, position_ids, use_cache):
        random.random(), np.random.random(), torch.rand(1)
        return self.function(self.embed(input_ids))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x + 0.01 * x.roll(1, 1), "see each other"),  # as a short convolution does
        (lambda x: x + torch.arange(x.shape[1])[:, None], "does not follow position_ids"),
        (lambda x: x * torch.nan, "not finite"),
        (lambda x: x.sum(), "for each token"),
    ],
)
def test_each_fault_of_a_model_of_ones_own_is_named(forward, message):
    with pytest.raises(h5store.UsageError, match=message):
        check_isolation(Own(forward))


@pytest.mark.parametrize("make", [lambda: tiny("gpt2"), lambda: Own(lambda x: x)])
def test_the_model_and_the_random_states_are_left_as_they_were(make):
    def snapshot():
        modes = [module.training for module in model.modules()]
        states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()
        return repr([modes, states, copy.deepcopy(getattr(model, "config", None))])

    model = make().train()
    next(model.children()).eval()
    before, weights = snapshot(), copy.deepcopy(model.state_dict())
    check_isolation(model)
    assert snapshot() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())
