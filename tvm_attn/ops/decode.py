"""`decode` and `decode_shared_prefix`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.decoding import Decoding, Partial
from tvm_attn.ops.dispatch import recorded
from tvm_attn.ops.kv_cache import KVCache, Scales
from tvm_attn.ops.memory import placed, reshaped
from tvm_attn.ops.replay import replayed
from tvm_attn.ops.results import finish, make_output
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import FLOAT_DTYPES, INDICES
from tvm_attn.tracing.trace import ModFunction

_MOST_PREFIX_SPLITS = 16
_SMALLEST_PREFIX_SPLIT = 512


@replayed
@recorded
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = None,
    mask: Tensor | None = None,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    partition_size: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    beam_table: Tensor | None = None,
    score_mod: ModFunction | None = None,
    mask_mod: ModFunction | None = None,
    causal: bool = True,
) -> Any:
    """Attention of each sequence's last tokens to its cached keys.

    Args:
        q: `[B,H,L,D]`.
        k_cache, v_cache: `[B,Hkv,capacity,D]`, or `[pages,Hkv,page_size,D]` with a page table.
        lengths: `[B]` cached keys, the last L included. 0 marks an idle row.
        page_table: `[B,max_pages]`.
        mask: broadcasts to `[B,H,L,S]`, where S is at least every length.
        k_scale, v_scale: of a quantized cache. They broadcast to its first three axes, but a 4-bit
            cache has four for each slot.
        partition_size: the keys in each split of split-KV; by default the kernel chooses.
        beam_table: `[B,tokens]`; the sequence whose cache holds each token.
        score_mod, mask_mod: as for `flex_attention`. Their indices are positions in the sequence.
        causal: with False, every query sees all of its sequence's keys.

    The other arguments are those of `attention`.
    """
    query, cache = open_cache(q, k_cache, v_cache, lengths, page_table, k_scale, v_scale)
    cache.add_beams(beam_table, appended=0)
    call = Decoding(
        cache,
        query.shape[:3],
        query.dtype,
        mask=mask,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        partition_size=partition_size,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    return _run_for_caller(call, query, return_lse, out)


def decode_shared_prefix(
    q: Tensor,
    k_prefix: Tensor,
    v_prefix: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    partition_size: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`decode` for sequences that all begin with one prompt, which is read once for the batch.

    `k_prefix` and `v_prefix` are `[1,Hkv,P,D]`, in q's dtype. The caches and `lengths` hold only
    what follows the prompt.
    """
    query, cache = open_cache(q, k_cache, v_cache, lengths, page_table, k_scale, v_scale)
    axes = "[1, Hkv, P, D]"
    dtypes = (query.dtype,)
    k = checks.tensor("k_prefix", k_prefix, dtypes, axes, 1, cache.kv_heads, None, cache.dims[0])
    v = checks.tensor(
        "v_prefix", v_prefix, dtypes, axes, 1, cache.kv_heads, k.shape[2], cache.dims[1]
    )
    cache.inputs.update(k_prefix=k, v_prefix=v)
    call = Decoding(
        cache,
        query.shape[:3],
        query.dtype,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        partition_size=partition_size,
    )
    if 0 not in query.shape:
        call.take_in(_attend_to_prefix(query, k, v, call))
    return _run_for_caller(call, query, return_lse, out)


def _attend_to_prefix(query: View, k: View, v: View, rest: Decoding) -> Partial:
    """Attends to the prefix with all the batch's queries, as if they were one sequence's.

    `rest` is the call over the sequences' own keys, which will take this result in.
    """
    batch, heads, queries, width = query.shape
    keys = k.shape[2]
    count = batch * queries
    # Left to itself, the kernel would pick its loop and its splits by the size of the batch.
    rows = (1, heads, max(count, 2))
    even = max(-(-keys // _MOST_PREFIX_SPLITS), _SMALLEST_PREFIX_SPLIT)
    folded = reshaped(query.swapaxes(0, 1), (1, heads, count, width))
    by_head, by_query, by_column = folded.strides[1:]
    folded = folded.part((*rows, width), (0, by_head, by_query if count > 1 else 0, by_column))
    prefix = KVCache({}, batch=1, k_cache=k, v_cache=v, page_table=None, k_scale=None, v_scale=None)
    for name, value in (("lengths", keys), ("later_keys", rows[2])):
        prefix.add(name, placed(np.array([value]), query.device), INDICES)
    call = Decoding(
        prefix,
        rows,
        query.dtype,
        scale=rest.scale,
        softcap=rest.softcap or None,
        partition_size=rest.arguments["partition_size"] or even,
    )
    shapes = [(*rows, v.shape[3]), rows]
    if call.kernel.takes("peak") and rest.kernel.takes("earlier_peak"):
        shapes.append(rows)
    results = [folded.empty(shape, call.real) for shape in shapes]
    call.run(folded, *results)
    real = (x.part((heads, count, *x.shape[3:]), x.strides[1:]) for x in results)
    return Partial(*(x.reshape((heads, batch, queries, *x.shape[2:])).swapaxes(0, 1) for x in real))


def open_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    page_table: Tensor | None,
    k_scale: Scales,
    v_scale: Scales,
) -> tuple[View, KVCache]:
    """Checks q and a cache against each other."""
    query = checks.tensor("q", q, FLOAT_DTYPES, "[B, H, L, D]", None, None, None, None)
    cache = KVCache({"q": query}, query.shape[0], k, v, page_table, k_scale, v_scale)
    cache.require("q", query.dtype, query.shape[3:])
    checks.kv_heads("k_cache", cache.kv_heads, query.shape[1])
    cache.add("lengths", lengths, INDICES)
    return query, cache


def _run_for_caller(call: Decoding, query: View, return_lse: bool, out: Tensor | None) -> Any:
    inputs = call.cache.inputs
    shape = (*call.rows, call.cache.dims[1])
    lse = query.empty(call.rows, call.real) if scalars.flag("return_lse", return_lse) else None
    result, written = make_output(out, query, shape, query.dtype, inputs)
    call.run(query, written, lse)
    return finish(out, result, written, query, inputs, lse)
