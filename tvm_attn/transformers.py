"""An attention implementation for Hugging Face transformers."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from tvm_attn.ops import checks
from tvm_attn.torch import attend, autocast

__all__ = ["register"]
NAME = "tvm_attn"


def register() -> None:
    """Make `from_pretrained(..., attn_implementation="tvm_attn")` available."""
    AttentionInterface.register(NAME, _attention)
    # Without a mask function of the same name, transformers drops padding silently.
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """`sdpa`'s mask: bool, with sliding windows in it, or None where causal says all."""
    model_code = sys.modules.get(type(config).__module__.replace("configuration_", "modeling_"))
    is_stock = model_code and ".modeling_" in model_code.__name__
    # Such a model would add this mask to its own scores, and be silently wrong.
    if is_stock and not hasattr(model_code, "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(
            f"attn_implementation: got {NAME!r}, but {config.model_type} models compute "
            "attention themselves; expected 'eager' or 'sdpa' for them"
        )
    return sdpa_mask(*args, config=config, **options)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if dropout:
        checks.dropout(dropout, None)
    if options.get("output_attentions"):
        raise ValueError(f"output_attentions: {NAME} never forms the probabilities; use 'eager'")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # No mask on a causal layer means top-left, except that one new token sees the whole cache.
    causal = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        causal = True

    mask = _add_bias(attention_mask, position_bias)
    if mask is not None:
        mask = mask[..., : key.shape[2]]
    if query.shape[0] == 1:  # learned queries are shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    # As [B,L,H,D] views, the result comes out in the layout that the model wants next.
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    sinks = None if s_aux is None else s_aux.reshape(-1)
    return attend(q, k, v, mask, causal, scaling, softcap or None, sinks, "blhd"), None


def _add_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias
