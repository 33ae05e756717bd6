"""The CPU schedule of the forward kernel.

Query rows lie along the vector. Keys and values are then broadcast one element at a time, so any
head size fills the lanes, and the softmax has no horizontal step.
"""

from __future__ import annotations

from typing import Any

from tvm import s_tir

from tvm_attn.kernels.call import Tiling
from tvm_attn.kernels.forward import forward
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.schedules.x86.bf16_dot import BF16_DOT
from tvm_attn.schedules.x86.primitives import (
    Handle,
    allow_in_place,
    largest_divisor,
    loops,
    spread_tasks_and_rows,
    vector_lanes,
)
from tvm_attn.schedules.x86.space import ForwardDecisions
from tvm_attn.spec import TIERS, KernelSpec


def schedule_forward(spec: KernelSpec, decisions: ForwardDecisions) -> s_tir.Schedule:
    tier = TIERS[spec.target]
    lanes = vector_lanes(spec)
    strip = decisions.vectors * lanes
    # vdpbf16ps sums two neighbours at a time. An odd head size multiplies in float32 instead.
    depth = 2 if tier.bf16_dot and spec.dtype == "bfloat16" and spec.head_dim % 2 == 0 else 1
    tiling = Tiling(
        strip=strip,
        strips=max(decisions.query_tile // strip, 1),
        key_tile=decisions.key_tile,
        key_group=decisions.key_rows,
        key_multiple=max(decisions.pv_unroll, depth),
        value_multiple=decisions.value_rows if depth > 1 else 1,  # `tensorize` takes whole tiles
        narrow=depth > 1,
        prefetch=bool(decisions.prefetch),
    )
    sch = s_tir.Schedule(forward(spec, tiling))

    spread_tasks_and_rows(sch, lanes)

    # Tiles are laid out with rows innermost, or just outside the pairs that one instruction sums.
    _lay_out(sch, "load_q", lambda s, i, d: (s, d // depth, i, d % depth))
    _lay_out(sch, "merge", lambda s, i, d: (s, d, i))
    for name in ("qk", "score", "exp", "pv", *["arrange_mask"] * bool(spec.mask)):
        _lay_out(sch, name, lambda i, j: (j, i))
    if depth > 1:
        _lay_out(sch, "round", lambda i, j: (j // depth, i, j % depth))
        _lay_out(sch, "load_v", lambda j, d: (j // depth, d, j % depth))

    # Memory is read and written along the head, so those copies turn their data in registers.
    microkernels.transpose(sch, loops(sch, "load_q")[0], lanes, depth)
    microkernels.transpose(sch, _rows_innermost(sch, "store")[0], lanes)
    if spec.mask:
        microkernels.transpose(sch, loops(sch, "arrange_mask")[0], lanes)
    _vectorize(sch, loops(sch, "load_k")[-1], lanes)
    if depth > 1:
        for j, _ in (loops(sch, "load_v"), _rows_innermost(sch, "round")):
            _, pair = sch.split(j, [None, depth])
            microkernels.interleave(sch, pair, lanes * depth)
    else:
        _vectorize(sch, loops(sch, "load_v")[-1], lanes)

    # Both products keep a tile of sums in registers, and finish it before it is stored.
    qk_unroll = largest_divisor(spec.head_dim // depth, decisions.qk_unroll)
    _product(sch, "qk", "score", decisions.key_rows, lanes, depth, qk_unroll)
    _product(sch, "pv", "merge", decisions.value_rows, lanes, depth, tiling.key_multiple // depth)

    # The sum takes each weight while it is still in a register.
    keys, _ = _rows_innermost(sch, "exp")
    sch.reverse_compute_at(sch.get_sblock("sum"), keys)
    _rows_innermost(sch, "max")
    for name in ("max", "exp", "sum"):
        _vectorize(sch, loops(sch, name)[-1], lanes)
    for name in ("max", "sum"):
        sch.decompose_reduction(sch.get_sblock(name), loops(sch, name)[0])

    for name in ("clear_weighted", "hide", *["add_mask"] * bool(spec.mask)):
        allow_in_place(sch, name)
        _vectorize(sch, _rows_innermost(sch, name)[-1], lanes)
    for name in ("clear_state", "absorb", "normalize"):
        allow_in_place(sch, name)
        _vectorize(sch, loops(sch, name)[0], lanes)
    return sch


def _product(
    sch: s_tir.Schedule, name: str, epilogue: str, rows: int, lanes: int, depth: int, unroll: int
) -> None:
    """Sum a `rows` by strip tile in registers, then run `epilogue` on it."""
    product = sch.get_sblock(name)
    i, m, k = sch.get_loops(product)
    tiles, row = sch.split(m, [None, rows])
    vector, lane = sch.split(i, [None, lanes])
    steps, step, pair = sch.split(k, [None, unroll, depth])
    sch.reorder(tiles, steps, step, row, vector, lane, pair)

    allow_in_place(sch, epilogue)
    sch.reverse_compute_at(sch.get_sblock(epilogue), tiles, preserve_unit_loops=True)
    epilogue_row, epilogue_lanes = _rows_innermost(sch, epilogue)
    _vectorize(sch, epilogue_lanes, lanes)
    for loop in (step, row, vector, epilogue_row):
        sch.unroll(loop)
    if depth == 1:
        sch.vectorize(lane)
    clear = sch.decompose_reduction(product, steps)
    sch.vectorize(sch.get_loops(clear)[-1])
    if depth > 1:
        sch.tensorize(lane, BF16_DOT)
    microkernels.peel_remainder(sch, tiles)


def _rows_innermost(sch: s_tir.Schedule, name: str) -> tuple[Handle, Handle]:
    *_, i, other = loops(sch, name)
    sch.reorder(other, i)
    return other, i


def _lay_out(sch: s_tir.Schedule, writer: str, layout: Any) -> None:
    sch.transform_layout(sch.get_sblock(writer), ("write", 0), layout)


def _vectorize(sch: s_tir.Schedule, loop: Handle, lanes: int) -> None:
    """Cut a loop of any constant length into vectors, and unroll a few of them."""
    extent = int(sch.get(loop).extent)
    width = largest_divisor(extent, 2 * lanes if extent % lanes else lanes)
    _, vector, lane = sch.split(loop, [None, largest_divisor(extent // width, 8), width])
    sch.unroll(vector)
    sch.vectorize(lane)
