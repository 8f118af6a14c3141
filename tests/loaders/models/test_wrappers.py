import copy

import flash_stand_in
import pytest
import torch
from flash_stand_in import FLASH
from made import store_of
from tiny_models import TEXTS, packing_error, tiny
from torch.nn.parallel import scatter_gather
from transformers import AutoConfig, AutoModelForCausalLM

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, check_isolation


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    store = store_of(tmp_path_factory.mktemp("documents") / "store", TEXTS, seq_len=None)
    return HDF5Dataset(store).pack(16, "best-fit")


def first(dataset):
    return RestartableDataLoader(dataset, 4).peek()


def on_two_gpus(model):
    parallel = torch.nn.DataParallel(model)
    parallel.device_ids = [0, 1]
    return parallel


def test_a_model_compiles_as_one_graph(packed):
    pytest.importorskip("transformers", "5.21")
    model, graphs = tiny("llama", num_hidden_layers=1), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    batch = first(packed.for_model(compiled))
    assert graphs == []
    assert batch["use_cache"] is False
    assert packing_error(model, batch, compiled) < 1e-3
    assert len(graphs) == 1


@pytest.mark.parametrize("part", ["model", "layer", "forward"])
def test_a_model_that_is_compiled_in_place_gets_plain_values(monkeypatch, packed, part):
    def backend(graph, inputs):
        pytest.fail("the check compiled the model")

    flash_stand_in.install(monkeypatch)
    model = tiny("llama", FLASH)
    if part == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        {"model": model, "layer": model.model.layers[0]}[part].compile(backend=backend)
    batch = first(packed.for_model(model))
    assert batch["use_cache"] is False
    assert type(batch["max_length_q"]) is type(batch["max_length_k"]) is int


def test_data_parallel_can_scatter_the_batch(monkeypatch, packed):
    def cut(devices, sizes, axis, tensor):  # what torch does, less the copy to each GPU
        return tensor.chunk(len(devices), axis)

    monkeypatch.setattr(scatter_gather.Scatter, "apply", cut)
    with pytest.raises(RuntimeError, match="1-dimensional"):
        scatter_gather.scatter_kwargs((), first(packed), [0, 1])
    model = tiny("llama")
    batch = first(packed.for_model(on_two_gpus(model)))
    _, halves = scatter_gather.scatter_kwargs((), batch, [0, 1])
    assert [len(half["input_ids"]) for half in halves] == [2, 2]
    assert max(packing_error(model, half) for half in halves) < 1e-3


def test_data_parallel_is_refused_where_it_would_cut_the_boundaries(monkeypatch, packed):
    flash_stand_in.install(monkeypatch)
    with pytest.raises(h5store.UsageError, match=r"DataParallel.*torchrun"):
        packed.for_model(on_two_gpus(tiny("llama", FLASH)))


@pytest.mark.filterwarnings("ignore:Position ids")
def test_peft_is_checked_with_its_adapter(monkeypatch, packed):
    peft = pytest.importorskip("peft")
    flash_stand_in.install(monkeypatch)
    targets = ["q_proj", "embed_tokens"]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", FLASH), lora)
    assert packing_error(model, first(packed.for_model(model))) < 1e-3
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(h5store.UsageError, match="see each other"):
        packed.for_model(peft.get_peft_model(tiny("llama"), prompts))


def test_the_trained_model_of_a_lightning_module_is_the_one_that_counts(packed):
    lightning = pytest.importorskip("lightning")

    class Distil(lightning.LightningModule):
        def __init__(self, teacher, student):
            super().__init__()
            self.teacher, self.student = teacher.requires_grad_(False), student

    assert "position_ids" in first(packed.for_model(Distil(tiny("bloom"), tiny("llama"))))
    with pytest.raises(h5store.UsageError, match="In Bloom"):
        packed.for_model(Distil(tiny("llama"), tiny("bloom")))


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(257, 4), torch.nn.Embedding(16, 4)

    def forward(self, input_ids, position_ids, labels=None):
        return self.tokens(input_ids) + self.positions(position_ids)


def test_keys_that_a_forward_cannot_take_are_left_out(packed):
    model = Own()
    assert model(**first(packed.for_model(model))).shape == (4, 16, 4)
    with pytest.raises(TypeError):
        model(**first(packed))


def test_a_wrapper_that_drops_the_positions_is_refused(packed):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny("llama")

        def forward(self, input_ids, labels=None):
            return self.inner(input_ids, labels=labels)

    with pytest.raises(h5store.UsageError, match="see each other"):
        packed.for_model(Wrapper())


def test_a_model_that_cannot_be_checked_is_refused(packed, tmp_path):
    class LossOnly(Own):
        def forward(self, input_ids, position_ids, labels=None):
            return super().forward(input_ids, position_ids).sum()

    with pytest.raises(h5store.UsageError, match=r"cannot be checked.*must return logits"):
        packed.for_model(LossOnly())
    unpacked = HDF5Dataset(store_of(tmp_path / "store", TEXTS, seq_len=None)).for_model(LossOnly())
    with pytest.raises(h5store.UsageError, match="cannot be checked"):
        first(unpacked.pack(16, "best-fit"))
    with pytest.raises(h5store.UsageError, match="Give the model itself"):
        packed.for_model("a-models-name")


@pytest.mark.parametrize(("kind", "refused"), [("llama", False), ("gpt_oss", False), ("mpt", True)])
def test_a_full_size_model_without_its_weights_is_checked_by_a_small_copy(packed, kind, refused):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, num_hidden_layers=2))
    config, state = copy.deepcopy(model.config), torch.get_rng_state()
    if refused:
        with pytest.raises(h5store.UsageError, match="see each other"):
            packed.for_model(model)
    else:
        packed.for_model(model)
    assert model.config == config
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "kind", ["granitemoehybrid", "bamba", "zamba2", "qwen3_next", "qwen3_5_moe_text", "nemotron_h"]
)
def test_a_full_size_hybrid_without_its_weights_is_found_out_by_a_small_copy(packed, kind):
    pytest.importorskip("transformers", "5.27")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind))
    with pytest.raises(h5store.UsageError, match=r"^In .* see each other|cannot take a packed"):
        packed.for_model(model)


def test_a_full_size_model_of_experts_and_latent_attention_passes_by_a_small_copy():
    pytest.importorskip("transformers", "5.27")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32"))
    check_isolation(model, varlen=True)
