"""`decode` and `decode_shared_prefix`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tvm_attn.ops import checks, refusals, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.kv_cache import KVCache
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import dense_rows, device_of, placed, reshaped
from tvm_attn.ops.mods import Mods
from tvm_attn.ops.results import finish, make_output
from tvm_attn.parameters import FAULTED, SERIAL_WORK
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import FLOAT_DTYPES, INDICES, real_of

_PREFIX_PARTITIONS, _PREFIX_PARTITION_SIZE = 16, 512  # the most, and the smallest
_FEWEST_ROWS = 4  # fewer query rows take as long, because reading K and V dominates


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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    causal: bool = True,
) -> Any:
    """Attention of each sequence's last tokens to its cached keys.

    Args:
        q: `[B,H,L,D]`.
        k_cache, v_cache: `[B,Hkv,capacity,D]`, or `[pages,Hkv,page_size,D]` with a page table.
        lengths: `[B]` cached keys, the last L included. 0 marks an idle row.
        page_table: `[B,max_pages]`.
        mask: broadcasts to `[B,H,L,S]`, where S is at least every length.
        k_scale, v_scale: of an int8 cache; they broadcast to its first three axes.
        partition_size: the keys in one task.
        beam_table: `[B,tokens]`; the sequence whose cache holds each token.
        score_mod, mask_mod: as for `flex_attention`. Their indices are positions in the sequence.
        causal: with False, every query sees all of its sequence's keys.

    The other arguments are those of `attention`.
    """
    query, cache = open_cache(q, k_cache, v_cache, lengths, page_table, k_scale, v_scale)
    cache.add_beams(beam_table, 0)
    call = Decoding(
        cache,
        query.shape[:3],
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
    return call.run_for_caller(query, return_lse, out)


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
    axes, dtypes, start = "[1, Hkv, P, D]", (query.dtype,), (1, cache.kv_heads)
    k = checks.tensor("k_prefix", k_prefix, dtypes, axes, *start, None, cache.dims[0])
    v = checks.tensor("v_prefix", v_prefix, dtypes, axes, *start, k.shape[2], cache.dims[1])
    cache.inputs.update(k_prefix=k, v_prefix=v)
    options = {"scale": scale, "softcap": softcap, "partition_size": partition_size}
    call = Decoding(cache, query.shape[:3], sinks=sinks, **options)
    if 0 not in query.shape:
        call.earlier = _attend_to_prefix(query, k, v, call)
    return call.run_for_caller(query, return_lse, out)


class Partial(NamedTuple):
    """A result over some of the keys, unrounded. With `row_max`, the lse leaves that out."""

    out: View
    lse: View
    row_max: View | None = None


def _attend_to_prefix(query: View, k: View, v: View, rest: Decoding) -> Partial:
    """All the batch's queries become those of one sequence. `rest` will take the result in."""
    (batch, heads, queries, width), keys = query.shape, k.shape[2]
    count = batch * queries
    # Left to itself, the kernel would pick its schedule and partitions by the size of the batch.
    rows = (1, heads, max(count, 2))
    even = max(-(-keys // _PREFIX_PARTITIONS), _PREFIX_PARTITION_SIZE)
    folded = reshaped(query.swapaxes(0, 1), (1, heads, count, width))
    by_head, by_query, by_column = folded.strides[1:]
    folded = folded.part((*rows, width), (0, by_head, by_query * (count > 1), by_column))
    prefix = KVCache({}, 1, k, v, None, None, None)
    for name, value in (("lengths", keys), ("later_keys", rows[2])):
        prefix.add(name, placed(np.array([value]), query.device), INDICES)
    options = {"scale": rest.scale, "softcap": rest.softcap or None}
    call = Decoding(prefix, rows, partition_size=rest.partition_size or even, **options)
    shapes = [(*rows, v.shape[3]), rows]
    if call.kernel.takes("peak") and rest.kernel.takes("earlier_peak"):
        shapes.append(rows)
    results = [folded.empty(shape, call.real) for shape in shapes]
    call.run(folded, *results)
    real = (x.part((heads, count, *x.shape[3:]), x.strides[1:]) for x in results)
    return Partial(*(x.reshape((heads, batch, queries, *x.shape[2:])).swapaxes(0, 1) for x in real))


def open_cache(
    q: Any, k: Any, v: Any, lengths: Any, *table_and_scales: Any
) -> tuple[View, KVCache]:
    query = checks.tensor("q", q, FLOAT_DTYPES, "[B, H, L, D]", None, None, None, None)
    cache = KVCache({"q": query}, query.shape[0], k, v, *table_and_scales)
    cache.require("q", query.dtype, query.shape[3:])
    checks.kv_heads("k_cache", cache.kv_heads, query.shape[1])
    cache.add("lengths", lengths, INDICES)
    return query, cache


class Decoding:
    """A call of the decode kernel whose options have been checked. `rows` is (B, H, L)."""

    appended = 0
    out_scale = 1.0
    earlier: Partial | None = None

    def __init__(
        self,
        cache: KVCache,
        rows: tuple[int, ...],
        *,
        mask: Any = None,
        causal: Any = True,
        window: Any = None,
        scale: Any = None,
        softcap: Any = None,
        sinks: Any = None,
        partition_size: Any = None,
        score_mod: Any = None,
        mask_mod: Any = None,
    ) -> None:
        self.cache, self.rows, self.real = cache, rows, real_of(cache.dtype)
        self.mask = self.sinks = self.mask_strides = None
        self.right = 0
        if window is not None or causal is not True:
            cache.left, self.right, _ = scalars.band(causal, window, None, None)
        if mask is not None:
            self.mask, self.mask_strides = checks.mask(mask, rows, None)
            cache.inputs["mask"] = self.mask
            if self.mask.shape[-1:] not in ((), (1,)):
                cache.limit(self.mask.shape[-1], "the keys that mask covers")
        self.scale, self.softcap = scalars.scale_and_softcap(
            scale, softcap, cache.dims[0], self.real
        )
        if sinks is not None:
            cache.inputs["sinks"], self.sinks = checks.sinks(sinks, rows[1])
        self.partition_size, self.mods = scalars.partition_size(partition_size), None
        if score_mod is not None or mask_mod is not None:
            extents = (*rows, cache.capacity)
            self.mods = Mods(cache.inputs, self.real, extents, score_mod, mask_mod)
        programs = self.mods.programs() if self.mods else {}
        # Found now, so that a step that cannot compile has not yet written.
        self.device = device_of(cache.inputs)
        mask_dtype, capped = self.mask and self.mask.dtype, self.softcap > 0
        self.kernel = find_kernel(
            "decode",
            cache.dtype,
            cache.dims,
            mask_dtype,
            capped,
            target_of(self.device),
            **programs,
        )

    def run_for_caller(self, query: View, return_lse: Any, out: Any) -> Any:
        inputs, shape = self.cache.inputs, (*self.rows, self.cache.dims[1])
        lse = query.empty(self.rows, self.real) if scalars.flag("return_lse", return_lse) else None
        result, written = make_output(out, query, shape, query.dtype, inputs)
        self.run(query, written, lse)
        return finish(out, result, written, query, inputs, lse)

    def run(self, query: View, out: View, lse: View | None, row_max: View | None = None) -> None:
        cache, (batch, heads, queries) = self.cache, self.rows
        if 0 in self.rows:
            return
        query = dense_rows(query)
        arguments = {
            **cache.arguments(),
            "q": operand(query, 3),
            "out": operand(out, 3),
            "heads": heads,
            "queries": queries,
            "right": self.right,
            "appended": self.appended,
            "partition_size": self.partition_size,
            "scale": self.scale,
            "softcap": self.softcap,
            "out_scale": self.out_scale,
        }
        if lse:
            arguments["lse"] = operand(lse, 2)
        if self.mask:
            arguments["mask"] = operand(self.mask, 4, self.mask_strides)
        if later := cache.inputs.get("later_keys"):
            arguments["later"] = operand(later, 1)
        if self.earlier:
            arguments["earlier"] = operand(self.earlier.out, 3)
            arguments["earlier_lse"] = operand(self.earlier.lse, 3)
            if self.earlier.row_max:
                arguments["earlier_peak"] = self.earlier.row_max.pointer
        if row_max:
            arguments["peak"] = row_max.pointer
        if self.sinks:
            arguments["sinks"] = operand(self.sinks, 0)
        if self.mods:
            arguments |= self.mods.arguments()
        rows = batch * max(heads * queries, cache.kv_heads * _FEWEST_ROWS)
        is_large = rows * cache.capacity * sum(cache.dims) > SERIAL_WORK
        status = self.kernel(workers(self.device, is_large), arguments)
        if status == FAULTED and self.mods:
            raise self.mods.fault()
        if status:
            refusals.explain_read(cache, queries, self.appended)
