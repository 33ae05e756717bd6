"""`attention` and `varlen_attention`."""

from __future__ import annotations

from typing import Any

from tvm_attn.ops import scalars
from tvm_attn.ops.call import Call, packed_call, strided_call
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.dispatch import autograd_for
from tvm_attn.ops.options import Options
from tvm_attn.ops.replay import replayed
from tvm_attn.ops.results import finish, make_output
from tvm_attn.runtime.calling import Arguments


@replayed
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    layout: str = "bhld",
    return_lse: bool = False,
    out: Tensor | None = None,
    quantize: str | None = None,
) -> Any:
    """softmax(scale * q k^T + mask) v, as a tensor of q's kind and dtype.

    Args:
        q, k, v: `[B,H,L,D]`, `[B or 1,Hkv,S,D]` and `[B or 1,Hkv,S,Dv]`, where Hkv divides H.
        mask: broadcasts to `[B,H,L,S]`. True shows a key; a float is added to its score.
        causal: the query at position p sees keys `j <= p`.
        window: `(left, right)` shows keys `p - left <= j <= p + right`; None is no bound.
        align: "top_left" puts query i at position i, "bottom_right" at `i + S - L`. Needed with
            `causal` or `window` when L != S.
        scale: `D ** -0.5` by default.
        softcap: makes each score `softcap * tanh(score / softcap)`, before the mask.
        sinks: `[H]` logits that join the softmax's denominator and have no value.
        dropout_p, seed: drops probabilities, in a pattern that depends on the seed alone.
        layout: "blhd" swaps the middle axes of q, k, v and the result.
        return_lse: return `(out, lse)`, with each row's log-sum-exp as `[B,H,L]`.
        out: a tensor to write the result into.
        quantize: "int8" runs both products in 8 bits, with scales that it finds itself.
    """
    options = Options(causal, window, align, scale, softcap, dropout_p, seed, layout, quantize)
    if out is None and (autograd := autograd_for(q, k, v, mask, sinks)):
        return autograd.attention(q, k, v, options, return_lse, mask=mask, sinks=sinks)
    call = strided_call(q, k, v, options, mask, sinks)
    return run_for_caller(call, call.forward_op(), return_lse, out)


@replayed
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention` over sequences that are packed end to end.

    Args:
        q, k, v: `[Tq,H,D]`, `[Tk,Hkv,D]` and `[Tk,Hkv,Dv]`.
        cu_seqlens_q, cu_seqlens_k: where each sequence starts, then the token count.
        return_lse: return `(out, lse)`, with the lse as `[H,Tq]`.

    The other arguments are those of `attention`, applied to each sequence.
    """
    options = Options(causal, window, align, scale, softcap, dropout_p, seed)
    if out is None and (autograd := autograd_for(q, k, v, sinks)):
        offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        return autograd.attention(q, k, v, options, return_lse, sinks=sinks, **offsets)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, options, sinks)
    return run_for_caller(call, call.forward_op(), return_lse, out)


def run_for_caller(
    call: Call, op: str, return_lse: bool, out: Tensor | None, more: Arguments | None = None
) -> Any:
    """Runs a forward kernel, and returns its results as the caller's kind of tensor."""
    query = call.query
    inputs = call.inputs
    shape = call.out_shape
    lse = query.empty(call.lse_shape, call.real) if scalars.flag("return_lse", return_lse) else None
    result, written = make_output(out, query, shape, query.dtype, inputs)
    if 0 in shape or not call.run(op, written, lse, None, more):
        call.check_offsets()
    return finish(out, result, written, query, inputs, lse)
