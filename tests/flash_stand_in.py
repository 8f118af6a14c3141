"""GPU kernels on a CPU: transformers' own dispatch, with plain torch in their place."""

import itertools
import sys

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as dispatch

FLASH = "flash_attention_2"


def _attend(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, softcap=0.0):
    assert not softcap
    q, k, v = (values.transpose(1, 2) for values in (q, k, v))
    options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def _attend_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
):
    """It insists on what the real kernel takes on trust."""
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    outputs = [
        _attend(q[None, a:b], k[None, a:b], v[None, a:b], dropout_p, softmax_scale, causal)[0]
        for a, b in itertools.pairwise(cu_seqlens_q.tolist())
    ]
    return torch.cat(outputs)


def install(monkeypatch):
    """From here on, a model may be built with attn_implementation=FLASH."""
    pytest.importorskip("transformers", "5.21")
    kernels = _attend, _attend_varlen, None, dispatch._pad_input, dispatch._unpad_input
    monkeypatch.setattr(dispatch, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(dispatch, "_loaded_implementation", None)
    check = transformers.PreTrainedModel._check_and_adjust_attn_implementation

    def allow_flash(model, attn_implementation, *arguments, **options):
        if attn_implementation == FLASH:
            return FLASH
        return check(model, attn_implementation, *arguments, **options)

    monkeypatch.setattr(
        transformers.PreTrainedModel, "_check_and_adjust_attn_implementation", allow_flash
    )


def install_linear_attention(monkeypatch, model):
    """Give a model kernels with the contracts of causal-conv1d and fla."""
    module = sys.modules[type(model).__module__]
    convolve = module.causal_conv1d_fn
    delta_rule = module.torch_chunk_gated_delta_rule

    def causal_conv1d_fn(values, weight, bias=None, activation=None, seq_idx=None, **_):
        sizes = values.shape[-1]
        if seq_idx is not None:
            sizes = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        parts = values.split(sizes, -1)
        return torch.cat([convolve(part, weight, bias, activation) for part in parts], -1)

    def chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=None, seq_idx=None, **options):
        if cu_seqlens is None:
            return delta_rule(q, k, v, g, beta, **options)
        if len(q) != 1:
            raise ValueError("The batch size is expected to be 1 when using `cu_seqlens`.")
        parts = zip(
            *(one.split(cu_seqlens.diff().tolist(), 1) for one in (q, k, v, g, beta)), strict=True
        )
        return torch.cat([delta_rule(*part, **options)[0] for part in parts], 1), None

    monkeypatch.setattr(module, "causal_conv1d_fn", causal_conv1d_fn)
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", chunk_gated_delta_rule)
