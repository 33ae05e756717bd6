"""`paged_attention`."""

from __future__ import annotations

from typing import Any

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.decoding import Decoding
from tvm_attn.ops.dispatch import recorded
from tvm_attn.ops.kv_cache import KVCache
from tvm_attn.ops.memory import dense_rows
from tvm_attn.ops.replay import replayed
from tvm_attn.ops.results import finish, make_output
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import FLOAT_DTYPES, INDICES
from tvm_attn.tracing.trace import ModFunction


@replayed
@recorded
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    page_table: Tensor | None,
    *,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    score_mod: ModFunction | None = None,
    mask_mod: ModFunction | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention for a whole mixed batch: each sequence's last tokens, over its cached keys.

    Args:
        q: `[T,H,D]`, the queries of all sequences end to end.
        k_cache, v_cache: `[pages,Hkv,page_size,D]`, which already hold the queries' own tokens.
        cu_seqlens_q: `[B+1]`; where each sequence's queries start, then T.
        lengths: `[B]` cached keys.
        page_table: `[B,max_pages]`. With None, sequence b's keys are all in page b.
        causal: with False, every query sees all of its sequence's keys.
        tree_mask: `[T,N]` bool; which of its sequence's new tokens each query sees, in place of
            `causal`. A new token's position is then the count of older keys plus its depth.
        return_lse: return `(out, lse)`, with the lse as `[H,T]`.

    The other arguments are those of `decode`.
    """
    query = checks.tensor("q", q, FLOAT_DTYPES, "[T, H, D]", None, None, None)
    offsets = checks.offsets("cu_seqlens_q", cu_seqlens_q)
    tokens, heads, width = query.shape
    batch = offsets.shape[0] - 1
    inputs = {"q": query, "cu_seqlens_q": offsets}
    cache = KVCache(inputs, batch, k_cache, v_cache, page_table, k_scale, v_scale)
    cache.require("q", query.dtype, (width,))
    checks.kv_heads("k_cache", cache.kv_heads, heads)
    cache.add("lengths", lengths, INDICES)
    causal = scalars.flag("causal", causal)
    tree = None
    if tree_mask is not None:
        tree = checks.tensor("tree_mask", tree_mask, ("bool",), "[T, N]", tokens, None)
        inputs["tree_mask"] = tree
    call = Decoding(
        cache,
        (batch, heads, tokens),
        query.dtype,
        op="paged_attention",
        tree=tree,
        causal=causal and tree is None,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    call.arguments["q_offsets"] = operand(offsets, 1)
    call.arguments["holds_queries"] = causal or tree is not None
    lse = (
        query.empty((heads, tokens), call.real) if scalars.flag("return_lse", return_lse) else None
    )
    result, written = make_output(out, query, (tokens, heads, cache.dims[1]), query.dtype, inputs)
    if 0 not in call.rows:
        # A copy has to come first, since it would give the axis of sequences a stride.
        call.run(_by_head(dense_rows(query)), _by_head(written), lse and lse.with_axis(0))
    elif not batch or checks.can_read(offsets):
        checks.offset_values("cu_seqlens_q", offsets, tokens)
    return finish(out, result, written, query, inputs, lse)


def _by_head(packed: View) -> View:
    """Views packed tokens as the kernel indexes them: by sequence (stride 0), head and token."""
    return packed.swapaxes(0, 1).with_axis(0)
