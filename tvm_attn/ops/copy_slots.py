"""`copy_slots`."""

from __future__ import annotations

from tvm_attn.ops import checks, refusals
from tvm_attn.ops.arguments import operand, run_rows
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.dispatch import recorded
from tvm_attn.ops.kv_cache import (
    ARRAY_DTYPES,
    CACHE_AXES,
    SCALE_AXES,
    format_of,
    group_scales,
    has_slot_scales,
)
from tvm_attn.ops.memory import dense_rows, device_of
from tvm_attn.ops.results import write_back
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View, describe, numpy_dtype
from tvm_attn.spec import FLOAT_DTYPES, INDICES, INT4


@recorded
def copy_slots(
    k_cache: Tensor,
    v_cache: Tensor | None,
    source: Tensor,
    target: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Copy tokens within a cache, as after a tree of drafts or before a shared page is changed.

    Args:
        v_cache: None where V is a slice of K's cache.
        source, target: `[N]` slots, each `page * page_size + offset`. All sources are read before
            any target is written. A target of -1 skips its pair.
        k_scale, v_scale: of a quantized cache. Those with an entry for each slot are copied too.
    """
    k = checks.tensor("k_cache", k_cache, ARRAY_DTYPES, CACHE_AXES, None, None, None, None)
    slots = pages, kv_heads, page_size = k.shape[:3]
    caches = {"k": k}
    if v_cache is not None:
        v = checks.tensor("v_cache", v_cache, ARRAY_DTYPES, CACHE_AXES, *slots, None)
        if (v.pointer, v.dtype, v.strides) != (k.pointer, k.dtype, k.strides) or v.shape > k.shape:
            caches["v"] = v  # Otherwise it is a slice of K's, and moves with that.
    inputs = {f"{name}_cache": view for name, view in caches.items()}
    for name, scale in (("k", k_scale), ("v", v_scale)):
        if name in caches and (view := _moving_scales(name, scale, caches[name])):
            inputs[f"{name}_scale"] = view
    written = list(inputs)
    inputs["source"] = checks.tensor("source", source, INDICES, "[N]", None)
    inputs["target"] = checks.tensor("target", target, INDICES, "[N]", *inputs["source"].shape)
    for name in written:
        checks.writable(name, inputs[name], inputs, is_scale=name.endswith("_scale"))
        checks.no_gradient(name, inputs[name])

    (pairs,) = inputs["source"].shape
    moved = {
        name: dense_rows(inputs[name]) if len(inputs[name].shape) == 4 else inputs[name]
        for name in written
    }
    arguments: Arguments = {
        "pairs": pairs,
        "pages": pages,
        "kv_heads": kv_heads,
        "page_size": page_size,
        "source": operand(inputs["source"], 1),
        "target": operand(inputs["target"], 1),
    }
    for name, view in moved.items():
        if len(view.shape) == 4:
            arguments |= _as_bytes(
                name.removesuffix("_cache"), view, view.strides[:3], view.shape[3]
            )
        else:
            strides = checks.broadcast(name, view.shape, view.strides, slots, SCALE_AXES)
            arguments |= _as_bytes(name, view, strides, 1)
    if not run_rows(
        "copy_slots", "float32", device_of(inputs), pairs * kv_heads * k.shape[3], arguments
    ):
        refusals.explain_copy(inputs["source"], inputs["target"], pages * page_size)
    for name, view in moved.items():
        write_back(inputs[name], view)


def _moving_scales(name: str, scale: Tensor | float | None, cache: View) -> View | None:
    """Returns the scales that move with a token, or None if all slots have the same ones."""
    label = f"{name}_scale"
    dtype = format_of(cache.dtype)
    if not checks.has_scales(label, scale, dtype):
        return None
    if dtype == INT4:
        return group_scales(label, scale, cache.shape[:3])
    if isinstance(scale, int | float):
        return None
    view = checks.tensor(label, describe(label, scale), FLOAT_DTYPES)
    by_page, _, by_slot = checks.broadcast(
        label, view.shape, view.strides, cache.shape[:3], SCALE_AXES
    )
    if has_slot_scales(view, cache.shape[:3]):
        return view
    if by_page or by_slot:
        raise ValueError(
            f"{label}: got shape {view.shape}, under which a copied token would change its value; "
            "expected a scale for each slot, or the same for all"
        )
    return None


def _as_bytes(name: str, view: View, strides: Ints, width: int) -> Arguments:
    size = numpy_dtype(view.dtype).itemsize
    tensor = (view.pointer, TYPE_CODES["uint8"], *(stride * size for stride in strides))
    return {name: tensor, f"{name}_width": width * size}
