"""Attention on jagged tensors, whose values are already packed as `varlen_attention` takes them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops.forward import varlen_attention
from tvm_attn.torch.conventions import autocast


def are_packed(*tensors: Any) -> bool:
    """Whether all are `[B,H,tokens,D]`, jagged in their tokens, with no gaps between sequences."""
    return all(
        x.layout == torch.jagged and x.dim() == 4 and x._ragged_idx == 2 and x.lengths() is None
        for x in tensors
    )


def attend_jagged(
    query: Any,
    key: Any,
    value: Any,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
) -> Tensor:
    heads, kv_heads = query.shape[1], key.shape[1]
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(
            f"key: got {kv_heads} heads for query's {heads}, expected as many, or enable_gqa=True"
        )
    offsets = key.offsets()
    # Comparing the values would break a compiled graph, and one symbol stands for equal lengths.
    if value.shape[2] != key.shape[2] and not torch.equal(value.offsets(), offsets):
        raise ValueError("value: got sequences of other lengths than key's, expected the same")
    q, k, v = autocast(*(x.transpose(1, 2).values() for x in (query, key, value)))
    out = varlen_attention(
        q,
        k,
        v,
        query.offsets(),
        offsets,
        causal=is_causal,
        align="top_left",
        scale=scale,
        dropout_p=dropout_p,
    )
    return torch.nested.nested_tensor_from_jagged(
        out,
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    ).transpose(1, 2)
