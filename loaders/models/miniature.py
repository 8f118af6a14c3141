"""A narrow copy of a transformers model, to run where the model itself must not be.

A forward pass of a sharded model waits for every rank, and leaves weights gathered. Whether
documents stay apart depends on the code, the layers and the attention, not on the weights.
"""

import copy
import math
from typing import Any

import torch

from h5store.errors import UsageError
from h5store.loaders.models.inspection import ModelInfo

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


def miniature_of(model: ModelInfo) -> torch.nn.Module:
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
    with torch.device("cpu"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # so that all ranks reach one verdict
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
