"""Run a model on a few packed rows, to see whether their documents stay apart.

A forward pass of a sharded model waits for every rank, and leaves weights gathered. Whether
documents stay apart does not depend on the weights, so a narrow copy runs in its place.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from h5store.batching.backend import seeded
from h5store.batching.collate import finish
from h5store.batching.styles import Style
from h5store.errors import UsageError, first_line
from h5store.loaders.backend import TORCH
from h5store.loaders.device import to_device
from h5store.loaders.models.adapter import ModelAdapter, if_checked
from h5store.loaders.models.inspection import ModelInfo, is_a

Row = list[torch.Tensor]  # the ids of its documents

_FIRST, _SECOND = 7, 9  # tokens in the two documents

SEPARATE_ROWS = (
    'Give each document its own row, with pack(seq_len, "none") or prepare --packing none, and '
    "leave isolate_documents and varlen out."
)
ADVICE = f"{SEPARATE_ROWS} Or accept this with isolate_documents=False."
_HEADS, _VOCABULARY, _INNER_WIDTH, _EXPERTS, _RANK, _STATE = 2, 512, 16, 8, 64, 32
_MOST_WEIGHTS = 200_000_000
# The most that each of these settings may be. Heads keep their widths, which kernels depend on.
_LIMITS = {
    _HEADS: (
        *("num_attention_heads", "num_key_value_heads", "num_kv_heads", "num_heads"),
        *("num_query_groups", "linear_num_key_heads", "linear_num_value_heads", "index_n_heads"),
        *("num_experts_per_tok", "top_k_experts"),
    ),
    _INNER_WIDTH: (
        *("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "n_inner"),
        *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
        "moe_shared_expert_intermediate_size",
    ),
    _EXPERTS: ("num_experts", "num_local_experts", "n_routed_experts"),
    _RANK: ("q_lora_rank", "kv_lora_rank", "adapter_rank"),
    _STATE: ("mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"),
    1: ("n_group", "topk_group", "n_groups", "mamba_n_groups", "mamba_ngroups", "depth"),
    _VOCABULARY: ("vocab_size", "vocab_size_per_layer_input"),
    _VOCABULARY - 1: ("pad_token_id", "bos_token_id", "eos_token_id"),
}
# The number and the width of Mamba-2's heads, whose product must follow the hidden size.
_MAMBA_HEADS = {
    "mamba_n_heads": "mamba_d_head",
    "n_mamba_heads": "mamba_headdim",
    "mamba_num_heads": "mamba_head_dim",
}


def isolation_problem(model: ModelInfo, adapter: ModelAdapter, varlen: bool) -> str:
    """Say why packed documents may affect each other and what to do, or return "" if they don't."""
    problem = _problem(model, adapter, varlen)
    if problem and not varlen and model.is_whole:
        joining = replace(adapter, unwanted_keys=frozenset())
        if not _problem(model, joining, varlen=True):
            return (
                f"{model.name} keeps documents apart only in a batch that is one joined row. Pass "
                "varlen=True to the dataset."
            )
    return problem


def _problem(model: ModelInfo, adapter: ModelAdapter, varlen: bool) -> str:
    try:
        if not _can_be_called(model):
            raise UsageError(f"{type(model.module).__name__} takes no input_ids")
        runnable = model
        if model.sharded or _waits_for_a_gpu(model):
            runnable = ModelInfo(_miniature_of(model))
        probe = _Probe(runnable, adapter, varlen)
        with _undisturbed(runnable), _precision_for(runnable):
            problem = probe.problem()
        return problem and f"{problem} {ADVICE}"
    except Exception as error:  # each model and kernel raises its own kinds
        reason = first_line(error) or type(error).__name__
    return (
        f"{model.name} cannot be checked for leaks between packed documents: {reason}. "
        "Call check_isolation on the part that gives logits, before it is sharded. "
        + if_checked("isolation", "that passes")
        + f" Otherwise: {SEPARATE_ROWS}"
    )


class _Probe:
    """Each row ends with the same document, whose outputs must be the same in all of them."""

    def __init__(self, model: ModelInfo, adapter: ModelAdapter, varlen: bool) -> None:
        if model.embedding is None:
            raise UsageError("it has no token embedding")
        self._model, self._embedding = model, model.embedding
        self._style = Style("hf", isolated=True, varlen=varlen)
        self._adapter = replace(adapter, id_limit=None, may_copy=False, longest_packed_row=None)

    def problem(self) -> str:
        name, size = self._adapter.model_name, self._embedding.num_embeddings
        # Special tokens sit at either end of a vocabulary.
        generator = torch.Generator()
        ids = size // 4 + torch.randint(size // 2, (3, _SECOND), generator=generator, device="cpu")
        first, other, second = ids[0, :_FIRST], ids[1, :_FIRST], ids[2]
        row, changed_row = [first, second], [other, second]
        try:
            packed = self._last(row, row)
        except TypeError as error:
            # The adapter took out what the model has no use for, so it lacks an argument of its
            # own, such as a mask that the user's code builds.
            if not is_a(self._model.module, "PreTrainedModel"):
                raise
            return f"{name} cannot take a packed batch ({error})."
        except ValueError as error:
            if "packed" not in str(error):  # as linear attention says without its kernels
                raise
            return f"{name} cannot take a packed batch: {first_line(error)}."
        if not packed.isfinite().all():
            raise UsageError("it gives values that are not finite")
        scale = float(packed.abs().max())
        rounding = 4 * torch.finfo(self._dtype()).eps
        moved = _distance(packed, self._last(changed_row, changed_row))
        if moved and moved > self._harmless(row, changed_row, max(1e-4, rounding) * scale):
            return (
                f"In {name}, packed documents see each other: the outputs for one moved by "
                f"{moved:.2g} when the one before it changed."
            )
        at_the_start = self._outputs(row[::-1], row[::-1])[0, :_SECOND]
        gap = _distance(packed, at_the_start)
        if gap > max(1e-2, 4 * rounding) * scale:
            return (
                f"In {name}, a document's outputs differ by {gap:.2g} with its place in the row, "
                "so the model does not follow position_ids."
            )
        if self._model.is_whole and self._model.counts_from_padding:
            return f"{name} counts positions from its pad token's id, and packed rows from 0."
        return ""

    def _harmless(self, row: Row, changed_row: Row, rounding: float) -> float:
        """Return how far a document may move when the one before it changes."""
        # 8-bit layers choose their outliers over the whole batch, so one row moves another.
        mixed = self._last(row, changed_row, packed=False)
        noise = _distance(mixed[0], self._last(row, row, packed=False)[0])
        noise += _distance(mixed[1], self._last(changed_row, changed_row, packed=False)[1])
        # In 16 bits a weak leak is no larger than rounding, but it is as large as with no boundary.
        joined = self._last([torch.cat(row)], [torch.cat(changed_row)], packed=False)
        return min(rounding + 2 * noise, _distance(joined[0], joined[1]) / 2)

    def _last(self, *rows: Row, packed: bool = True) -> torch.Tensor:
        return self._outputs(*rows, packed=packed)[:, -_SECOND:]

    def _outputs(self, *rows: Row, packed: bool = True) -> torch.Tensor:
        """Return [rows, tokens, features]. Give two rows: some kernels are right only for one.

        Unless `packed`, the rows are never joined, and only their positions tell documents apart.
        """
        documents = [document for row in rows for document in row]
        height = 1 if packed and self._style.varlen else len(rows)
        ids = torch.cat(documents).view(height, -1)
        positions = torch.cat([torch.arange(len(one), device="cpu") for one in documents])
        batch = {"input_ids": ids, "position_ids": positions.view_as(ids), "use_cache": False}
        if packed:
            batch = finish(batch, self._style, TORCH)
        isolated = packed or "cu_seq_lens_q" in self._model.parameters
        batch = to_device(self._adapter(batch, isolated), self._embedding.weight.device)
        try:
            output = self._model.module(**batch)
        except TypeError:
            if "labels" not in self._model.parameters:
                raise
            # A model of the user's own may always compute its loss.
            output = self._model.module(**batch, labels=batch["input_ids"])
        if isinstance(output, Mapping):
            output = output.get("logits", output.get("last_hidden_state"))
        elif isinstance(output, tuple | list):
            output = output[0]
        width = ids.shape[1]
        per_token = isinstance(output, torch.Tensor) and output.ndim == 3
        if not per_token or len(output) != height or output.shape[1] < width:
            raise UsageError("it must return logits or hidden states for each token")
        # Prompt tuning puts tokens of its own in front.
        outputs: torch.Tensor = output[:, -width:].reshape(len(rows), _FIRST + _SECOND, -1)
        return outputs.float()

    def _dtype(self) -> torch.dtype:
        """Return the type that the model computes in."""
        weight = self._embedding.weight
        mixed = hasattr(self._model.module, "_original_forward")  # accelerate adds the autocast
        if mixed or torch.is_autocast_enabled(weight.device.type):
            return torch.bfloat16
        return weight.dtype


def _can_be_called(model: ModelInfo) -> bool:
    """The forward that torch and Lightning give a module takes any key, and only raises."""
    forward = type(model.module).forward
    inherited = forward.__qualname__ in ("_forward_unimplemented", "LightningModule.forward")
    return model.takes("input_ids") and not inherited


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).abs().max())


def _waits_for_a_gpu(model: ModelInfo) -> bool:
    on_cpu = model.embedding is not None and model.embedding.weight.device.type == "cpu"
    return model.needs_gpu_kernels and on_cpu and torch.cuda.is_available()


def _precision_for(model: ModelInfo) -> AbstractContextManager[object]:
    """GPU kernels take only 16 bits, and a trainer's autocast is not on yet."""
    assert model.embedding is not None
    weight = model.embedding.weight
    if model.needs_gpu_kernels and weight.is_cuda and weight.dtype == torch.float32:
        return torch.autocast("cuda", torch.bfloat16)
    return nullcontext()


@contextmanager
def _undisturbed(model: ModelInfo) -> Iterator[None]:
    modes = {module: module.training for module in model.module.modules()}
    gpus = {weight.device for weight in model.module.parameters() if weight.is_cuda}
    try:
        with seeded(0), torch.random.fork_rng(gpus), torch.no_grad(), ExitStack() as stack:
            if model.compiled:  # else it would compile for each of these shapes
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            model.module.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _miniature_of(model: ModelInfo) -> torch.nn.Module:
    """Return a model of the same class, layers and attention, with random weights."""
    if model.pretrained is None:
        raise UsageError("its weights are sharded, and it is no transformers model")
    # FSDP puts a subclass of its own in the place of the model's class.
    classes = type(model.pretrained).__mro__
    model_class = next(one for one in classes if not one.__module__.startswith("torch."))
    config = copy.deepcopy(model.config)
    _narrow(config)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in model_class(config).parameters())
    if weights > _MOST_WEIGHTS:
        raise UsageError("its weights are sharded, and no small copy of it can be made")
    with torch.device("cpu"), seeded(0):  # so that all ranks reach one verdict
        miniature: torch.nn.Module = model_class(config)
    if model.needs_gpu_kernels and torch.cuda.is_available():
        return miniature.to("cuda", torch.bfloat16)
    return miniature


def _narrow(config: Any) -> None:
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            _narrow(getattr(config, name))
    settings, heads = vars(config), getattr(config, "num_attention_heads", None)
    if isinstance(heads, int) and heads > _HEADS and hasattr(config, "hidden_size"):
        head_width = settings.get("head_dim") or config.hidden_size // heads
        config.hidden_size = _HEADS * head_width
        config.num_attention_heads = _HEADS
        _lower(settings, "word_embed_proj_dim", config.hidden_size)
        _lower(settings, "attention_hidden_size", 2 * config.hidden_size)  # Zamba's
        for count, width in _MAMBA_HEADS.items():
            if count in settings:
                inner = config.hidden_size * settings.get("mamba_expand", 2)
                if settings.get("mamba_d_ssm"):
                    settings["mamba_d_ssm"] = inner
                settings[width] = math.gcd(settings[width], inner)
                settings[count] = inner // settings[width]
    for most, names in _LIMITS.items():
        for name in names:
            _lower(settings, name, most)


def _lower(settings: dict[str, object], name: str, most: int) -> None:
    value = settings.get(name)
    if isinstance(value, int) and value > most:
        settings[name] = most
    elif isinstance(value, list):  # one for each layer
        settings[name] = [min(one, most) for one in value]
