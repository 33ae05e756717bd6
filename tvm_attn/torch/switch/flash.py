"""PyTorch's fused CPU operators, which its autograd, transforms and compiled graphs all call.

Results have the strides of PyTorch's, because compiled code relies on those.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import DispatchKeySet, Tensor

from tvm_attn.ops.backward import LARGEST_EXACT_LSE, Backward, attention_backward
from tvm_attn.ops.call import strided_call
from tvm_attn.ops.forward import attention
from tvm_attn.ops.options import Options
from tvm_attn.ops.replay import replayed
from tvm_attn.torch.switch.choice import FEW_TOKENS, FEWEST_TOKENS, Left, Stock, attempt, launch

_FEW_QUERIES = 32
_LEAST_WORK = 2**19  # This counts the multiplications that the scores take.


def forward(stock: Stock, keys: DispatchKeySet, *arguments: object, **options: object) -> object:
    return attempt(_forward, *arguments, **options) or stock(keys, *arguments, **options)


def backward(stock: Stock, keys: DispatchKeySet, *arguments: object, **options: object) -> object:
    return attempt(_backward, *arguments, **options) or stock(keys, *arguments, **options)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    _require_usual(q, k, attn_mask, dropout_p)
    _require_work(q, k)
    out, lse = launch(
        attention,
        q,
        k,
        v,
        mask=attn_mask,
        causal=is_causal,
        align="top_left",
        scale=scale,
        return_lse=True,
        out=torch.empty_like(q),
    )
    if attn_mask is not None:
        # PyTorch's lse of a row that sees no key is 0, and its backward kernel may get this one.
        lse.nan_to_num_(math.nan, math.inf, 0.0)
    return out, lse.mT.contiguous().mT


def _backward(
    dout: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    _require_usual(q, k, attn_mask, dropout_p)
    if min(q.shape[2], k.shape[2]) < FEWEST_TOKENS:
        raise Left(FEW_TOKENS)
    _require_work(q, k)
    if dout is None:
        raise Left("the output has no gradient")
    if q.element_size() > 2 and q.shape[2] <= min(_FEW_QUERIES, k.shape[2] // 4):
        raise Left("PyTorch's backward pass is faster for a few queries on many keys")
    tensors = (*(x.transpose(1, 2) for x in (dout, q, k, v, out)), lse.contiguous())
    has_exact_lse = lse.numel() and lse.abs().max().item() <= LARGEST_EXACT_LSE
    run = _from_exact_lse if has_exact_lse else attention_backward
    options = {"causal": is_causal, "align": "top_left", "scale": scale, "layout": "blhd"}
    return tuple(x.transpose(1, 2) for x in launch(run, *tensors, mask=attn_mask, **options))


@replayed
def _from_exact_lse(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`attention_backward`, less its look at the lse, which a replay could not repeat."""
    call = strided_call(q, k, v, Options(**options), mask)
    backward = Backward(call, dout, out, lse, None, None)
    backward.run()
    return tuple(x.tensor for x in backward.gradients)


def _require_work(q: Tensor, k: Tensor) -> None:
    """`sdpa` takes a plain call without gradients at any size, as handing it on costs more."""
    if q.dtype == torch.float32 and q.numel() * k.shape[2] < _LEAST_WORK:
        raise Left("PyTorch is faster on so small a call")


def _require_usual(q: Tensor, k: Tensor, mask: Tensor | None, dropout_p: float) -> None:
    """Whoever calls these operators directly still gets PyTorch's errors."""
    is_usual = mask is None or (mask.dim() in (2, 4) and mask.dtype in (q.dtype, torch.float32))
    if dropout_p or not is_usual or q.dim() != 4 or k.dim() != 4:
        raise Left("PyTorch's fused operator does not take these arguments")
