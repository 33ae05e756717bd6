"""`write_cache`, and the write that `decode_step` shares with it."""

from __future__ import annotations

import math

from tvm_attn.ops import checks, refusals, scalars
from tvm_attn.ops.arguments import Tokens, operand, run_rows
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.kv_cache import KVCache
from tvm_attn.ops.memory import dense_rows, device_of
from tvm_attn.ops.results import write_back
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import FLOAT_DTYPES, INDICES, real_of

_REACH_THE_CACHE = (
    *("k", "v", "qkv", "qkv_bias", "qkv_scale", "cos", "sin"),
    *("k_cache", "v_cache", "k_scale", "v_scale"),
)


def write_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    starts: Tensor | None = None,
    counts: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    layout: str = "bhld",
) -> None:
    """Write a prompt's keys and values into the caches of `decode`.

    Args:
        k, v: `[B,Hkv,L,D]`, or `[T,Hkv,D]` with `cu_seqlens`.
        starts: `[B]` keys that each sequence already holds; by default 0.
        counts: `[B]`; only so many of each sequence's first tokens are written.
        k_scale, v_scale: of an int8 cache. With one entry for each slot, they are computed.
    """
    keys = checks.tensor("k", k, FLOAT_DTYPES)
    scalars.choice("layout", layout, scalars.LAYOUTS)
    tokens = Tokens("k", keys, layout, cu_seqlens)
    values = checks.tensor("v", v, (keys.dtype,), "k's but for the last", *keys.shape[:-1], None)
    inputs = {"k": keys, "v": values}
    cache = KVCache(inputs, tokens.batch, k_cache, v_cache, page_table, k_scale, v_scale)
    cache.require("k", keys.dtype, (tokens.width, values.shape[-1]))
    if cache.kv_heads != tokens.heads:
        raise ValueError(f"k_cache: got {cache.kv_heads} heads, expected k's {tokens.heads}")
    for name, tensor in (("starts", starts), ("counts", counts)):
        if tensor is not None:
            cache.add(name, tensor, INDICES)
    cache.left = 0  # no earlier key is needed
    append(cache, device_of(inputs), tokens, keys, values)


def append(cache: KVCache, device: Device | None, tokens: Tokens, k: View, v: View) -> None:
    inputs = cache.inputs
    _refuse_gradients(inputs)
    computed = [name for name in ("k_scale", "v_scale") if _is_per_slot(cache, name)]
    for name in ("k_cache", "v_cache", *computed):
        checks.writable(name, inputs[name], inputs)
    k, v = dense_rows(k), dense_rows(v)
    arguments = {
        **cache.arguments(),
        **tokens.arguments,
        "new_k": tokens.operand(k),
        "new_v": tokens.operand(v),
        "counts": operand(inputs.get("counts"), 1),
        "k_width": cache.dims[0],
        "v_width": cache.dims[1],
        "computes_k_scale": "k_scale" in computed,
        "computes_v_scale": "v_scale" in computed,
    }
    rows = tokens.count * cache.kv_heads
    checked = cache.capacity * cache.batch * cache.kv_heads if cache.dtype == "int8" else 0
    if not run_rows(
        "write_cache", real_of(k.dtype), device, rows * sum(cache.dims) + checked, arguments
    ):
        refusals.explain_append(cache, tokens, computed)
    write_back(inputs["k_cache"], cache.k)
    write_back(inputs["v_cache"], cache.v)
    for name in computed:
        write_back(inputs[name], inputs[name])


def _refuse_gradients(inputs: dict[str, View]) -> None:
    """Autograd would take what is later read from the cache for a constant."""
    for name in _REACH_THE_CACHE:
        if name in inputs and inputs[name].tracks_gradient():
            raise ValueError(
                f"{name}: got a tensor that requires grad, but no gradient passes through a "
                "cache; expected a detached one, or torch.no_grad()"
            )


def _is_per_slot(cache: KVCache, name: str) -> bool:
    view = cache.inputs.get(name)
    if view is None or not view.shape:
        return False
    distinct = (size for size, step in zip(view.shape, view.strides, strict=True) if step)
    return math.prod(distinct) == math.prod(cache.slots)
