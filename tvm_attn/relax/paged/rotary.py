"""Splits a fused qkv and rotates q and k, with TVM's own angles.

TVM's function computes an angle anew for each head, and so would outlast the attention.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import tirx
from tvm.relax.frontend.nn.llm.position_embedding import switch_rope_freq_func
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign


def split_rotary(given: Mapping[str, Any], scaling: dict[str, Any]) -> tirx.PrimFunc:
    """`given` has the arguments of the cache, and `scaling` is their `rope_scaling`."""
    heads, kv_heads = given["num_attention_heads"], given["num_key_value_heads"]
    width, dtype = given["qk_head_dim"], given["dtype"]
    rotated = given["rotary_dim"] or width
    tokens, offset = (tirx.Var(name, "int64") for name in ("tokens", "offset"))

    def tensor(name: str, count: int) -> Buffer:
        return T.match_buffer(T.arg(name, T.handle()), (tokens, count, width), dtype)

    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_attr({"tirx.is_scheduled": True, "tirx.noalias": True})
        qkv = tensor("qkv", heads + 2 * kv_heads)
        positions = T.arg("positions", T.handle())
        positions = T.match_buffer(positions, (tokens,), "int32", elem_offset=offset)
        q, k, v = tensor("q", heads), tensor("k", kv_heads), tensor("v", kv_heads)
        rotates = T.arg("rotates", tirx.Var("rotates", "int64"))
        with T.parallel(ir.index(0), tokens) as t, ir.stage("token"):
            for target, first in ((q, 0), (k, heads), (v, heads + kv_heads)):
                with T.grid(target.shape[1], width) as (h, d):
                    assign(target[t, h, d], qkv[t, first + h, d])
            cos, sin = (ir.allocate(name, (rotated,), "float32") for name in ("cos", "sin"))
            with ir.when(rotates > 0):
                position = positions[t] * tirx.const(given["rope_scale"], "float32")
                with T.serial(rotated) as d:
                    angles = switch_rope_freq_func(scaling)
                    *pair, lets = angles(position, d, rotated, given["rope_theta"], "float32")
                    for var, value in reversed(lets.items()):  # Each may use the later ones.
                        T.Bind(value, var=var)
                    assign(cos[d], pair[0])
                    assign(sin[d], pair[1])
                for target, first in ((q, 0), (k, heads)):
                    with T.grid(target.shape[1], rotated // 2) as (h, n):
                        a, b = _pair(n, rotated, scaling)
                        x, y = (qkv[t, first + h, d].astype("float32") for d in (a, b))
                        assign(target[t, h, a], (cos[a] * x - sin[a] * y).astype(dtype))
                        assign(target[t, h, b], (cos[b] * y + sin[b] * x).astype(dtype))
    return builder.get()


def _pair(n: Expr, rotated: int, scaling: Mapping[str, Any]) -> tuple[Expr, Expr]:
    """Returns the two columns that rotate together."""
    return (2 * n, 2 * n + 1) if scaling.get("rope_type") == "gptj" else (n, n + rotated // 2)
