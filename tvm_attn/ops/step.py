"""`decode_step`."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.append import Append
from tvm_attn.ops.arguments import Tokens, operand, run_rows
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.decoding import Decoding
from tvm_attn.ops.dispatch import recorded
from tvm_attn.ops.kv_cache import KVCache, format_of
from tvm_attn.ops.lookup import MissingKernel, find_kernel
from tvm_attn.ops.memory import clear, dense_rows, placed
from tvm_attn.ops.projection import PROJECTED, Projection, Rotary, heads_arguments
from tvm_attn.ops.replay import replayed
from tvm_attn.ops.results import finish, make_output
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.calling import Arguments, NamedKernel
from tvm_attn.runtime.cpu import Target
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import INDICES, NO_DIMS, SCALED_DTYPES
from tvm_attn.tracing.trace import ModFunction


@replayed
@recorded
def decode_step(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    *,
    qkv_bias: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rope: str = "neox",
    positions: Tensor | None = None,
    active: Tensor | None = None,
    beam_table: Tensor | None = None,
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
    qkv_scale: Tensor | None = None,
    out_scale: float | None = None,
    score_mod: ModFunction | None = None,
    mask_mod: ModFunction | None = None,
) -> Any:
    """Add the bias, rotate q and k, append k and v to the cache, and attend. Returns `[B,H,D]`.

    Args:
        qkv: `[B,H+2*Hkv,D]`, with `qkv_bias` as `[H+2*Hkv,D]`.
        lengths: `[B]` keys before the step, and so the slot to write. The caller advances them.
            One integer serves all rows.
        cos, sin: `[max_positions,R/2]`, which rotate a head's first R elements, or any other form
            that `apply_rotary` takes. `[B,1,...]` holds the angles of this step.
        rope: "neox" pairs i with `i + R/2`, and "interleaved" 2i with `2i + 1`.
        positions: `[B]`, by default `lengths`; or `[B,2]`, one for each half of the head.
        active: `[B]` bool. A row with False writes nothing and gives zeros.
        qkv_scale: `[H+2*Hkv,D]`, which an int32 `qkv` is multiplied by.
        out_scale: makes the output int8, with this scale.

    The other arguments are those of `decode`.
    """
    fused = checks.tensor("qkv", qkv, PROJECTED, "[B, H+2*Hkv, D]", None, None, None)
    inputs = {"qkv": fused}
    batch, all_heads, width = fused.shape
    cache = KVCache(inputs, batch, k_cache, v_cache, page_table, k_scale, v_scale)
    kv_heads = cache.kv_heads
    heads = all_heads - 2 * kv_heads
    if heads <= 0 or not kv_heads or heads % kv_heads:
        expected = f"H + 2 * Hkv, where H is a multiple of the cache's Hkv, {kv_heads}"
        raise ValueError(f"qkv: got {all_heads} heads, expected {expected}")
    dtype = step_dtype(fused.dtype, cache.dtype)
    cache.require("qkv", dtype, (width, width))
    counted = cache.add("lengths", _for_each_row(lengths, fused), INDICES)
    if active is not None:
        cache.add("active", active, ("bool",))
    cache.add_beams(beam_table, appended=1)
    projection = Projection(inputs, "qkv", fused.shape[1:], qkv_scale, qkv_bias, "qkv_bias")
    rotary = Rotary(inputs, cos, sin, rope, positions, batch, (batch,), width, counted)
    call = Decoding(
        cache,
        (batch, heads, 1),
        dtype,
        mask=mask,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        partition_size=partition_size,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    call.arguments["appended"] = 1
    if out_scale is not None:
        call.arguments["out_scale"] = scalars.output_scale(out_scale, dtype)
        dtype = "int8"
    lse = fused.empty((batch, heads), call.real) if scalars.flag("return_lse", return_lse) else None
    result, written = make_output(out, fused, (batch, heads, width), dtype, inputs)

    raw = ready = dense_rows(fused).with_axis(2)
    tokens = Tokens("qkv", raw, "bhld")
    finishing: Arguments = {}
    if projection.scale or projection.bias or rotary.parts:
        ready = raw.empty(raw.shape, call.real)
        finishing = heads_arguments(
            tokens,
            operand(raw, 3),
            operand(ready, 3),
            projection,
            rotary,
            heads=range(all_heads),
            rotated=heads + kv_heads,
            active=inputs.get("active"),
        )
    k, v = ready.from_index(1, heads), ready.from_index(1, heads + kv_heads)
    append = Append(cache, tokens, k, v, in_use=cache.left)
    if call.device:  # The step's kernels share a status, so that a refusal stops the rest.
        call.device = replace(call.device, status=call.device.empty((1,), "int64"))
    if _start_at_once(call.device, finishing | append.arguments):
        append.write_back()
    else:
        elements = math.prod(raw.shape)
        if finishing and not run_rows("rotary", call.real, call.device, elements, finishing):
            rotary.explain(inputs.get("active"))
        append.run(call.device)
    call.run(ready, written.with_axis(2), lse)
    return finish(out, result, written, fused, inputs, lse)


def _start_at_once(device: Device | None, arguments: Arguments) -> bool:
    """Rotates and writes in one launch on a GPU, and returns whether that is done.

    If not, the two kernels of the CPU's path take over, and name the cause of any refusal.
    """
    if not (device and device.status):
        return False
    kernel = _starting_kernel(device.gpu.target)
    if kernel and not kernel(device, arguments):
        return True
    clear(device.status)
    return False


@functools.cache
def _starting_kernel(target: Target) -> NamedKernel | None:
    try:
        return find_kernel("start_step", "float32", NO_DIMS, None, False, target)
    except MissingKernel:  # A bundle need not have it.
        return None


def step_dtype(qkv: str, cache: str) -> str:
    """Returns the dtype whose accuracy a step has, which is its result's without `out_scale`."""
    if qkv != "int32":
        return qkv
    return "float32" if format_of(cache) in SCALED_DTYPES else cache


def _for_each_row(lengths: Tensor | int, qkv: View) -> View:
    """Repeats a single length, without a copy."""
    if isinstance(lengths, numbers.Number):
        length = scalars.integer("lengths", lengths, 0, UNBOUNDED)
        lengths = placed(np.array(length, np.int64), qkv.device)
    view = describe("lengths", lengths)
    return view if view.shape else view.part(qkv.shape[:1], (0,))
