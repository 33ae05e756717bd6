"""`vdpbf16ps` as a tensor intrinsic. Its wrapper, or a model of it, comes from an `.ll` file."""

from __future__ import annotations

from collections.abc import Callable

from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels import ir
from tvm_attn.kernels.elements import ELEMENTS
from tvm_attn.kernels.ir import Buffer
from tvm_attn.schedules.x86.microkernels import ramp

BF16_DOT = "tvm_attn.bf16_dot"


def _bf16_dot(emit: Callable[[Buffer, Buffer, Buffer], None]) -> tirx.PrimFunc:
    """Sixteen sums, each of one shared pair of bfloat16 times a pair of its own."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        shared, own, sums = (
            T.match_buffer(
                T.arg(name, T.handle()),
                [ir.index(n) for n in shape],
                dtype,
                elem_offset=tirx.Var("offset", "int64"),
                scope=scope,
                align=1,
                offset_factor=1,
                layout=None,
            )
            for name, shape, dtype, scope in (
                ("shared", (2,), "uint16", "global"),
                ("own", (16, 2), "uint16", "global"),
                ("sums", (16,), "float32", "local"),
            )
        )
        with T.sblock("root"):
            T.reads(sums[0:16], shared[0:2], own[0:16, 0:2])
            T.writes(sums[0:16])
            emit(shared, own, sums)
    return builder.get()


def _describe_bf16_dot(shared: Buffer, own: Buffer, sums: Buffer) -> None:
    widen = ELEMENTS["bfloat16"].widen
    with ir.block("update", 16, 2, reduces=True) as (i, p):
        ir.assign(sums[i], sums[i] + widen(shared[p]) * widen(own[i, p]))


def _call_bf16_dot(shared: Buffer, own: Buffer, sums: Buffer) -> None:
    pair = tirx.Broadcast(tirx.reinterpret("uint32", shared[ramp(0, 2)]), 16)
    pairs = tirx.reinterpret("uint32x16", own[ir.index(0), ramp(0, 32)])
    old = sums[ramp(0, 16)]
    ir.assign(old, tirx.call_pure_extern("float32x16", "tvm_attn_bf16_dot", old, pair, pairs))


s_tir.TensorIntrin.register(
    BF16_DOT, _bf16_dot(_describe_bf16_dot), _bf16_dot(_call_bf16_dot), override=True
)
