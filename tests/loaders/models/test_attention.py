import flash_stand_in
import pytest
import torch
from flash_stand_in import FLASH
from made import store_of
from tiny_models import TEXTS, packing_error, tiny
from training import arguments
from transformers import AutoModel

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, check_isolation, evaluation_loader
from h5store.loaders.huggingface import RestartableTrainer

ROUNDING, LEAK = 1e-3, 0.1
WITH_FLASH = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"]
WITH_FLASH += ["olmo2", "gpt_neox", "gpt2"]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("documents") / "store", TEXTS, seq_len=None)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("rows") / "store", TEXTS, packing="best-fit")


@pytest.fixture
def flash(monkeypatch):
    flash_stand_in.install(monkeypatch)


def first(dataset, size=3, **options):
    return RestartableDataLoader(dataset, size, **options).peek()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("varlen", [False, True])
def test_packed_documents_are_right_under_flash_attention(flash, documents, size, varlen):
    batch = first(HDF5Dataset(documents, varlen=varlen).pack(16, "best-fit"), size)
    assert packing_error(tiny("llama", FLASH), batch) < ROUNDING


@pytest.mark.parametrize("kind", [*WITH_FLASH, "opt", "falcon", "gptj", "gpt_bigcode"])
def test_a_family_is_right_under_each_attention(flash, documents, rows, kind):
    kernels = ["eager"] if kind in ("gptj", "gemma2") else ["eager", "sdpa"]
    if kind in WITH_FLASH:
        kernels.append(FLASH)
    for attention in kernels:
        model = tiny(kind, attention)
        if kind == "gpt2":  # its flash path cannot take float32
            model.double()
        assert packing_error(model, first(HDF5Dataset(documents).pack(16, "best-fit"))) < ROUNDING
        assert packing_error(model, first(HDF5Dataset(rows).for_model(model))) < ROUNDING


def test_the_longest_document_reaches_the_kernel_as_a_python_int(flash, documents, rows, tmp_path):
    model, seen = tiny("llama", FLASH), []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, __, given: seen.append(type(given["max_length_q"])), with_kwargs=True
    )
    for dataset in (HDF5Dataset(rows), HDF5Dataset(documents).pack(16, "best-fit")):
        model(**first(dataset.for_model(model), device="cpu"))
        loaders = {
            "train_loader": RestartableDataLoader(dataset, 2),
            "eval_loader": evaluation_loader(dataset, 2),
        }
        trainer = RestartableTrainer(model, arguments(tmp_path, max_steps=1), **loaders)
        trainer.train(), trainer.evaluate()
    assert set(seen) == {int}


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_text"])
def test_linear_attention_asks_for_varlen_which_is_right(monkeypatch, documents, kind):
    pytest.importorskip("transformers", "5.27")
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    sizes = {"num_experts_per_tok": 2} if kind == "qwen3_next" else {}
    model = tiny(kind, layer_types=["linear_attention", "full_attention"], **heads, **sizes)
    with pytest.raises(h5store.UsageError, match="cannot take a packed batch"):
        HDF5Dataset(documents, varlen=True).for_model(model)
    flash_stand_in.install_linear_attention(monkeypatch, model)
    with pytest.raises(h5store.UsageError, match="Pass varlen=True"):
        HDF5Dataset(documents).pack(16, "best-fit").for_model(model)
    joined = HDF5Dataset(documents, varlen=True).pack(16, "best-fit").for_model(model)
    assert packing_error(model, first(joined)) < ROUNDING


def test_llama_4_takes_packed_rows_only_as_far_as_its_temperature_is_level(documents):
    pytest.importorskip("transformers", "5.21")
    sizes = {"intermediate_size_mlp": 16, "num_local_experts": 2, "no_rope_layer_interval": 2}
    model = tiny("llama4_text", floor_scale=20, attention_chunk_size=20, attn_scale=1.0, **sizes)
    dataset = HDF5Dataset(documents)
    assert packing_error(model, first(dataset.pack(16, "best-fit").for_model(model))) < ROUNDING
    assert packing_error(model, first(dataset.pack(32, "best-fit"))) > LEAK
    with pytest.raises(h5store.UsageError, match="Past 20 tokens"):
        first(dataset.pack(32, "best-fit").for_model(model))
    with pytest.raises(h5store.UsageError, match="Past 20 tokens"):
        HDF5Dataset(documents, varlen=True).for_model(model)


class Int8(torch.nn.Module):
    """As in LLM.int8: 8-bit activations, but for features that are large anywhere in a batch."""

    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, values):
        outliers = (values.abs() > 2.5).flatten(0, -2).any(0)
        step = values.masked_fill(outliers, 0).abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        return self.linear(torch.where(outliers, values, (values / step).round() * step))


@pytest.mark.parametrize("varlen", [False, True])
def test_the_noise_of_8_bit_layers_is_no_leak_and_hides_none(varlen):
    llama, mpt = tiny("llama"), tiny("mpt")
    for block in [layer.mlp for layer in llama.model.layers] + [mpt.transformer.blocks[0].ffn]:
        block.up_proj = Int8(block.up_proj)
    check_isolation(llama, varlen=varlen)
    with pytest.raises(h5store.UsageError, match="documents see each other"):
        check_isolation(mpt, varlen=varlen)


class Mean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(257, 4)

    def forward(self, input_ids):
        return self.embed(input_ids) + self.embed(input_ids).mean(1, keepdim=True)


def test_an_encoder_that_reads_the_whole_joined_row_is_refused():
    with pytest.raises(h5store.UsageError, match="documents see each other"):
        check_isolation(Mean(), varlen=True)


@pytest.mark.filterwarnings("ignore:.*is padding")
@pytest.mark.parametrize("kind", ["bloom", "mpt", "mamba"])
def test_a_model_that_cannot_isolate_is_refused_with_advice_that_works(documents, rows, kind):
    pytest.importorskip("transformers", "5.21")  # an older BLOOM has an error of its own
    model = tiny(kind)
    with pytest.raises(h5store.UsageError, match=r'see each other.*pack\(seq_len, "none"\)'):
        HDF5Dataset(rows).for_model(model)
    unpacked = HDF5Dataset(documents).for_model(model)
    with pytest.raises(h5store.UsageError, match="see each other"):
        first(unpacked.pack(16, "best-fit"))

    batch = first(HDF5Dataset(documents).pack(16, "none").for_model(model))
    alone = model(batch["input_ids"][1:2, :4]).logits
    torch.testing.assert_close(model(**batch).logits[1:2, :4], alone, atol=ROUNDING, rtol=0)
    accepted = HDF5Dataset(rows, isolate_documents=False).for_model(model)
    assert model(**first(accepted)).loss.isfinite()


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama", "opt", "roberta"])
def test_left_padding_leaves_a_documents_outputs_as_they_are(documents, kind):
    def error(dataset):
        batch = first(dataset, padding_side="left")
        del batch["labels"]
        alone = model(batch["input_ids"][1:2, -4:]).last_hidden_state
        return (model(**batch).last_hidden_state[1:2, -4:] - alone).abs().max()

    model, dataset = tiny(kind, auto=AutoModel), HDF5Dataset(documents)
    assert error(dataset.for_model(model)) < ROUNDING
    assert error(dataset) < ROUNDING or kind == "roberta"  # with a decoder's tokenizer here


def test_left_padded_prompts_generate_what_each_does_alone(tmp_path):
    pytest.importorskip("transformers", "5.21")
    records = [{"prompt": text} for text in TEXTS[:3]]
    store = store_of(tmp_path / "store", records, seq_len=None, task="prompt")
    model = tiny("gpt2")
    batch = first(HDF5Dataset(store).for_model(model), padding_side="left")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(model.generate(**batch, **options).logits)
    alone = torch.stack(model.generate(torch.tensor([[*b"bee"]]), **options).logits)
    torch.testing.assert_close(together[:, 1:2], alone, atol=ROUNDING, rtol=0)
