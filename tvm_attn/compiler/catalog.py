"""Which kernels each public function needs, with its common options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tvm_attn.spec import CUDA_TARGETS, LINEAR_DIMS, NO_DIMS, SCALED_DTYPES, KernelSpec, real_of

_OWN = "own"  # This stands for a mask in the dtype of q.
_PLAIN: dict[str, Any] = {}
_BOOL_MASK = {"mask": "bool"}
_OWN_MASK = {"mask": _OWN}
_FLOAT_MASK = {"mask": "float32"}
_SOFTCAP = {"softcap": True}
_DROPOUT = {"dropout": True}
_MIXED = {"mixed": True}
# The options that a bundle has for each operator, as fields of the spec.
_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "attention": [_PLAIN, _BOOL_MASK, _OWN_MASK, _FLOAT_MASK, _SOFTCAP, _DROPOUT],
    "attention_backward": [_PLAIN, _BOOL_MASK, _OWN_MASK, _FLOAT_MASK, _SOFTCAP, _DROPOUT],
    "varlen_attention": [_PLAIN, _SOFTCAP, _DROPOUT],
    "varlen_attention_backward": [_PLAIN, _SOFTCAP, _DROPOUT],
    "decode": [_PLAIN, _BOOL_MASK, _FLOAT_MASK, _SOFTCAP, _MIXED],
    "paged_attention": [_PLAIN, _BOOL_MASK, _SOFTCAP, _MIXED],
    "dynamic_attention": [_PLAIN, _BOOL_MASK, _OWN_MASK],
    "probabilities": [_PLAIN, _BOOL_MASK, _OWN_MASK],
    "quantized_attention": [_PLAIN, _BOOL_MASK, _FLOAT_MASK, {"mask": "bfloat16"}],
}
_COPIES = ("copy", "upload")
_STEP = "start_step"
_CACHE_OPS = ("decode", "write_cache", "rotary")
_LAYER_OPS = ("attention", "linear")

# The operators of each public function. To tune a function is to tune its first one.
FUNCTIONS: dict[str, tuple[str, ...]] = {
    **{x: (x,) for x in ("attention", "varlen_attention", "flex_attention", "decode")},
    **{f"{x}_backward": (f"{x}_backward", x) for x in ("attention", "varlen_attention")},
    "merge_states": ("merge_states",),
    "attention_probabilities": ("probabilities", "attention"),
    "multi_head_attention": ("attention",),
    "multi_head_attention_backward": ("attention_backward", "attention"),
    "projected_attention": _LAYER_OPS,
    "projected_attention_backward": ("attention_backward", *_LAYER_OPS),
    "project_kv": ("linear",),
    "decode_step": _CACHE_OPS,
    "paged_attention": ("paged_attention",),
    "copy_slots": ("copy_slots",),
    "decode_shared_prefix": ("decode",),
    "split_qkv": ("rotary",),
    "apply_rotary": ("rotary",),
    "write_cache": ("write_cache",),
    "bias_activation": ("activation",),
    "remove_padding": ("padding",),
    "restore_padding": ("padding",),
    "quantized_attention": ("quantized_attention",),
    "dynamic_attention": ("dynamic_attention", "attention"),  # `attention` with `quantize="int8"`
    "quantize": ("convert",),
    "dequantize": ("convert",),
    "calibrate": ("attention", "quantized_attention", "convert"),
}


def plain_spec(op: str, dtype: str, size: int, tier: str) -> KernelSpec | None:
    """Returns the operator's kernel without options, or None if it has none for this dtype.

    The dtype int8 means an int8 cache, or the 8-bit kernels.
    """
    spec = KernelSpec(op, dtype, size, size, tier)
    if spec.is_cuda and dtype == "float64":
        return None
    if spec.family == "rows":
        real = "float32" if op in ("padding", "copy_slots") else real_of(dtype)
        spec = KernelSpec(op, real, *NO_DIMS, tier)
    elif spec.family == "quantized":
        spec = replace(spec, dtype="uint8")
    elif dtype in (*SCALED_DTYPES, "uint8"):
        if spec.family == "dynamic" and "int8" in dtype:
            spec = replace(spec, dtype="float32")
        elif not (spec.is_cached and spec.has_possible_cache()):
            return None
    elif op == "linear":
        spec = KernelSpec(op, real_of(dtype), *LINEAR_DIMS, tier)
    return None if (spec.family, dtype) == ("dynamic", "float64") else spec.on_lowest_tier()


def for_target(specs: Iterable[KernelSpec], target: str) -> list[KernelSpec]:
    """Returns the same kernels for another target, and the helpers that any call there may need."""
    own = (spec for spec in specs if spec.op not in (*_COPIES, _STEP))
    moved = [replace(spec, target=target).on_lowest_tier() for spec in own]
    if target not in CUDA_TARGETS:
        return moved
    moved = [spec for spec in moved if spec.dtype != "float64"]
    # A block mask that captures nothing on the GPU is sorted on the CPU.
    moved += [replace(spec, target="generic") for spec in moved if spec.op == "sort_blocks"]
    has_step = {"write_cache", "rotary"} <= {spec.op for spec in moved}
    helpers = (*_COPIES, _STEP) if has_step else _COPIES
    return moved + [KernelSpec(op, "float32", *NO_DIMS, target) for op in helpers]


def common_specs(function: str, dtype: str, size: int, tier: str) -> Iterator[KernelSpec]:
    """Yields a public function's kernels, once for each of its common options."""
    if function == "dynamic_attention" and "int8" in dtype:
        dtype = "float32"
    for op in FUNCTIONS[function]:
        if plain := plain_spec(op, dtype, size, tier):
            for options in _OPTIONS.get(op, [_PLAIN]):
                spec = replace(plain, **options)
                if spec.mixed and dtype not in ("bfloat16", "float16"):
                    continue
                yield replace(spec, mask=dtype) if spec.mask == _OWN else spec
