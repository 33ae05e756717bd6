"""TVM's paged KV cache, with this library's attention in the place of its scalar kernels."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend.nn.llm import kv_cache

from tvm_attn.relax import targets
from tvm_attn.relax.graph import Value
from tvm_attn.relax.paged import library
from tvm_attn.relax.paged.rotary import split_rotary
from tvm_attn.spec import MAX_HEAD_DIM

_DTYPES = ("float32", "float16", "bfloat16")
_NEW_KEYS = "q q_indptr k v kv_indptr q_positions"
_PAGES = "pages page_indptr page_values length_info k_positions q_positions out lse"
_SCALES = "rotary_mode rope_scale rope_theta sm_scale"
# TVM's runtime takes these functions in this order, from the argument `_FIRST_ATTENTION` on.
_ATTENTION = {
    "ragged_prefill": f"{_NEW_KEYS} k_positions out lse causal {_SCALES}",
    "prefill": f"q q_indptr {_PAGES} causal {_SCALES}",
    "decode": f"q {_PAGES} {_SCALES}",
    "sliding_prefill": f"q q_indptr {_PAGES} causal {_SCALES}",
    "sliding_decode": f"q {_PAGES} {_SCALES}",
    "tree": f"q q_indptr {_PAGES} {_SCALES} tree_indptr tree_order",
    "ragged_tree": f"{_NEW_KEYS} tree_indptr tree_order out lse {_SCALES}",
}
_FIRST_ATTENTION = 15
_SPLIT_ROTARY = 24


class _Replacing(kv_cache.PagedKVCache):
    """`TIRPagedKVCache` hands the call that creates the cache to this class, its next base."""

    _library: library.Library
    _given: Mapping[str, Any]  # the arguments of the cache, by name

    def __init__(self, *, _expr: Value, _name: str) -> None:
        builder = relax.BlockBuilder.current()
        given = self._given
        creator, *arguments = _expr.args
        for n, (name, parameters) in enumerate(_ATTENTION.items(), _FIRST_ATTENTION):
            # TVM 0.27 passes its two tree functions in the wrong order, but never rotates in them.
            backend, own = arguments[n].fields
            # With a symbol, the function outlives the removal of dead code.
            builder.update_func(own, builder.get()[own].with_attr("global_symbol", own.name_hint))
            window = given["layer_sliding_window_size"] if name == "sliding_prefill" else 0
            has_code = n == _FIRST_ATTENTION
            function = library.attention(self._library, parameters, window, own.name_hint, has_code)
            added = builder.add_func(function, f"tvm_attn_{name}")
            arguments[n] = relax.Tuple([backend, added])
        scaling = kv_cache._prepare_yarn_rope_scaling(given["rope_scaling"], given["rope_theta"])
        if scaling.get("rope_type") != "longrope":  # That one takes its factors in each call.
            rotary = split_rotary(given, scaling)
            arguments[_SPLIT_ROTARY] = builder.add_func(rotary, "tvm_attn_rotary")
        call = relax.Call(_expr.op, [creator, *arguments], _expr.attrs, _expr.ty_args)
        super().__init__(_expr=call, _name=_name)


class PagedKVCache(kv_cache.TIRPagedKVCache, _Replacing):
    """TVM's paged cache for an `llvm` target. It takes the arguments of `TIRPagedKVCache`.

    The kernels become part of the module. TVM's own still run where the cache holds keys that are
    not rotated yet: with `RopeMode.INLINE`, which `support_sliding_window` makes of `NORMAL` too.
    """

    def __init__(self, *args: object, **options: object) -> None:
        bound = inspect.signature(super().__init__).bind(*args, **options)
        bound.apply_defaults()
        given = bound.arguments
        dtype, head_dim = str(given["dtype"]), given["qk_head_dim"]
        _check(given["target"], dtype, head_dim, given["v_head_dim"])
        if given["rope_mode"] == kv_cache.RopeMode.INLINE:
            advice = "RopeMode.INLINE keeps TVM's scalar attention; use RopeMode.NORMAL"
            warnings.warn(f"tvm-attn: {advice}", stacklevel=2)
        self._library = library.build(dtype, head_dim, targets.resolve(given["target"]))
        self._given = given
        kv_cache.TIRPagedKVCache.__init__(self, *args, **options)


def _check(target: tvm.target.Target, dtype: str, head_dim: int, value_dim: int) -> None:
    if not isinstance(target, tvm.target.Target) or target.kind.name != "llvm":
        raise ValueError(f"target: got {target}, expected a TVM target of the kind llvm")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype: got {dtype}, expected one of {', '.join(_DTYPES)}")
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"qk_head_dim: got {head_dim}, expected 1 to {MAX_HEAD_DIM}")
    if value_dim != head_dim:  # TVM's pool has one width, and TVM has no MLA for the CPU.
        raise ValueError(f"v_head_dim: got {value_dim}, expected qk_head_dim's {head_dim}")
