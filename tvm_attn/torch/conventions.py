"""How PyTorch's attention functions read their arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import forward


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    layout: str = "bhld",
    quantize: str | None = None,
    dropout_p: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`attention`, with PyTorch's top-left alignment."""
    result: Tensor = forward.attention(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        align="top_left",
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout_p,
        layout=layout,
        quantize=quantize,
        out=out,
    )
    return result


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors in the dtype that autocast gives PyTorch's own attention."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )


def require_tensors(query: object, key: object, value: object) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: got {type(tensor).__name__}, expected a torch tensor")


def unwrap_mask(mask: Tensor, is_causal: bool, query: Tensor) -> tuple[Tensor | None, bool]:
    """Returns the mask and the causal flag that PyTorch's arguments stand for.

    A `torch.nn.attention.bias.CausalBias` is a tensor whose memory means nothing.
    """
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask: got {type(mask).__name__}, expected a torch tensor or None")
    if type(mask).__name__ != "CausalBias":
        return mask, is_causal
    bias: Any = mask
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return None, True
    everything = torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=query.device)
    return everything.tril(bias.seq_len_kv - bias.seq_len_q), is_causal
