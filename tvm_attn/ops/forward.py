"""`attention` and `varlen_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm_attn.ops import checks
from tvm_attn.ops.lookup import find_kernel
from tvm_attn.ops.results import finish, hand_over, make_output
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.tensors import View
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.spec import real_of

Tensor = Any
Window = tuple[int | None, int | None]

SERIAL_WORK = 2**18  # multiply-adds that take less time than waking another thread
_FEWEST_ROWS = 16  # fewer query rows cost as much as this many
_NO_MASK = (0, 0, 0, 0)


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
        dropout_p, seed: reserved for dropout; `dropout_p` has to be 0.
        layout: "blhd" swaps the middle axes of q, k, v and the result.
        return_lse: return `(out, lse)`, with each row's log-sum-exp as `[B,H,L]`.
        out: a tensor to write the result into.
    """
    checks.choice("layout", layout, checks.LAYOUTS)
    h, t = (1, 2) if layout == "bhld" else (2, 1)
    query, key, value = checks.operands(q, k, v, layout)
    batch, heads, queries, keys = query.shape[0], query.shape[h], query.shape[t], key.shape[t]
    checks.head_groups(heads, key.shape[h], value.shape[h], keys, value.shape[t])
    checks.batch("k", key, batch)
    checks.batch("v", value, batch)
    lengths = None if queries == keys else f"there are {queries} queries and {keys} keys"
    band = checks.band(causal, window, align, lengths)
    inputs = {"q": query, "k": key, "v": value}
    mask_strides: Sequence[int] = _NO_MASK
    if mask is not None:
        inputs["mask"], mask_strides = checks.mask(mask, (batch, heads, queries), keys)
    checks.dropout(dropout_p, seed)
    sizes = (batch, heads, key.shape[h], queries, keys)
    return _run(
        inputs, (h, t), sizes, (*mask_strides, *band), scale, softcap, sinks, return_lse, out
    )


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
    query, key, value = checks.operands(q, k, v, "thd")
    (queries, heads, _), (keys, kv_heads, _) = query.shape, key.shape
    checks.head_groups(heads, kv_heads, value.shape[1], keys, value.shape[0])
    q_offsets = checks.offsets("cu_seqlens_q", cu_seqlens_q)
    k_offsets = checks.offsets("cu_seqlens_k", cu_seqlens_k)
    count = q_offsets.shape[0]
    if k_offsets.shape[0] != count:
        raise ValueError(
            f"cu_seqlens_k: got {k_offsets.shape[0]} offsets, expected {count}, as for q"
        )
    same = align is not None or (q_offsets.numpy() == k_offsets.numpy()).all()
    band = checks.band(causal, window, align, None if same else "the two offset arrays differ")
    checks.dropout(dropout_p, seed)
    inputs = {
        "q": query,
        "k": key,
        "v": value,
        "cu_seqlens_q": q_offsets,
        "cu_seqlens_k": k_offsets,
    }
    sizes = (count - 1, heads, kv_heads, queries, keys)
    return _run(inputs, (1, 0), sizes, (*_NO_MASK, *band), scale, softcap, sinks, return_lse, out)


def _run(
    inputs: dict[str, View],
    axes: tuple[int, int],
    sizes: tuple[int, int, int, int, int],
    visibility: tuple[int, ...],
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    out: Tensor | None,
) -> Any:
    """Check the options that both functions share, then call the kernel."""
    query, mask, packed = inputs["q"], inputs.get("mask"), "cu_seqlens_q" in inputs
    batch, heads, kv_heads, queries, keys = sizes
    dtype, dims = query.dtype, (query.shape[-1], inputs["v"].shape[-1])
    real = real_of(dtype)
    scale, cap = checks.scale_and_softcap(scale, softcap, dims[0], real)
    sink_logits = lse = None
    if sinks is not None:
        inputs["sinks"], sink_logits = checks.sinks(sinks, heads)
    if checks.flag("return_lse", return_lse):
        lse = query.empty((heads, queries) if packed else (batch, heads, queries), real)
    shape = query.shape[:-1] + dims[1:]
    result, written = make_output(out, query, shape, dtype, inputs)

    refused = True
    if 0 not in shape:
        q, k, v = (
            query.with_dense_rows(),
            inputs["k"].with_dense_rows(),
            inputs["v"].with_dense_rows(),
        )
        pointers = [q.pointer, k.pointer, v.pointer, written.pointer, lse.pointer if lse else 0]
        pointers += (mask.pointer if mask else 0, sink_logits.pointer if sink_logits else 0)
        if packed:
            for view in (inputs["cu_seqlens_q"], inputs["cu_seqlens_k"]):
                pointers += (view.pointer, TYPE_CODES[view.dtype], view.strides[0])
        else:
            pointers += (0, 0, 0, 0, 0, 0)
        strides: list[int] = []
        h, t = axes
        for view in (q, k, v, written):
            steps = view.strides
            strides += (0 if packed or view.shape[0] == 1 else steps[0], steps[h], steps[t])
        strides += (0 if packed else heads * queries, queries)
        op = "varlen_attention" if packed else "attention"
        kernel = find_kernel(op, dtype, dims, mask and mask.dtype, cap > 0, current_target())
        work = batch * max(heads * queries, kv_heads * _FEWEST_ROWS) * keys * (dims[0] + dims[1])
        threads = get_num_threads() if work > SERIAL_WORK else 1
        refused = bool(kernel(threads, (*pointers, *sizes, *strides, *visibility, scale, cap)))
    if packed and refused:
        checks.offset_values("cu_seqlens_q", inputs["cu_seqlens_q"], queries)
        checks.offset_values("cu_seqlens_k", inputs["cu_seqlens_k"], keys)

    output = finish(out, result, written, query, inputs)
    return (output, hand_over(lse, query, inputs)) if lse else output
