"""The CPU schedule of a product, and of the logits that all tiled kernels start from."""

from __future__ import annotations

from tvm import s_tir

from tvm_attn.schedules.x86 import amx, microkernels
from tvm_attn.schedules.x86.dots import Dot, intrinsic
from tvm_attn.schedules.x86.primitives import (
    Handle,
    allow_in_place,
    largest_divisor,
    lay_out,
    loops,
    rows_innermost,
    vector_lanes,
    vectorize,
)
from tvm_attn.schedules.x86.space import ForwardDecisions
from tvm_attn.spec import KernelSpec


def schedule_product(
    sch: s_tir.Schedule,
    name: str,
    epilogue: str,
    rows: int,
    lanes: int,
    unroll: int,
    dot: Dot | None = None,
    stage: str | None = None,
) -> None:
    """Sum a `rows` by strip tile in registers, then run `epilogue` on it.

    `stage` names the block around both, if the kernel itself loops over those tiles."""
    lay_out(sch, name, lambda i, j: (j, i))
    product = sch.get_sblock(name)
    i, m, k = sch.get_loops(product)[-3:]
    tiles, row = sch.split(m, [None, rows])
    if dot and dot.depths > 1:
        sch.reorder(tiles, row, i, k)
        _follow(sch, epilogue, tiles, lanes)
        amx.mark(sch, row, loops(sch, stage)[-1] if stage else tiles)
        return
    vector, lane = sch.split(i, [None, lanes])
    steps, step, pair = sch.split(k, [None, unroll, dot.depth if dot else 1])
    sch.reorder(tiles, steps, step, row, vector, lane, pair)
    for loop in (_follow(sch, epilogue, tiles, lanes), step, row, vector):
        sch.unroll(loop)
    if not dot:
        sch.vectorize(lane)
    clear = sch.decompose_reduction(product, steps)
    sch.vectorize(sch.get_loops(clear)[-1])
    if dot:
        sch.tensorize(lane, intrinsic(dot))
    microkernels.peel_remainder(sch, tiles)


def _follow(sch: s_tir.Schedule, epilogue: str, tiles: Handle, lanes: int) -> Handle:
    """Returns the epilogue's loop over the rows of a tile."""
    allow_in_place(sch, epilogue)
    sch.reverse_compute_at(sch.get_sblock(epilogue), tiles, preserve_unit_loops=True)
    rows, along = rows_innermost(sch, epilogue)
    vectorize(sch, along, lanes)
    return rows


def arrange_across_keys(sch: s_tir.Schedule, copy: str, dot: Dot) -> None:
    """For a product that sums over keys: those that one instruction sums lie side by side."""
    keys, columns = loops(sch, copy)[-2:]
    if dot.depths == 1:
        lay_out(sch, copy, lambda j, d: (j // dot.depth, d, j % dot.depth))
        microkernels.pack(sch, sch.split(keys, [None, dot.depth])[1], dot.lanes)
    else:
        side = 32 if dot.depth == 2 and int(sch.get(columns).extent) % 32 == 0 else 16
        lay_out(sch, copy, lambda j, d: (d, j))
        microkernels.transpose(sch, sch.split(keys, [None, side])[1], side)


def schedule_logits(
    sch: s_tir.Schedule, spec: KernelSpec, decisions: ForwardDecisions, dot: Dot | None
) -> None:
    lanes, depth = vector_lanes(spec), dot.depth if dot else 1
    # Tiles are laid out with rows innermost, or just outside the entries that a dot sums.
    lay_out(sch, "load_q", lambda s, i, d: (s, d // depth, i, d % depth))
    for name in ("score", *["arrange_mask"] * bool(spec.mask)):
        lay_out(sch, name, lambda i, j: (j, i))

    # Memory is read along the head or the keys, so those copies turn their data in registers.
    microkernels.transpose(sch, loops(sch, "load_q")[-2], lanes, depth)
    if spec.mask:
        microkernels.transpose(sch, loops(sch, "arrange_mask")[0], lanes)

    unroll = largest_divisor(-(-spec.head_dim // depth), decisions.qk_unroll)
    schedule_product(sch, "qk", "score", decisions.key_rows, lanes, unroll, dot, "logits")
    for name in ("hide", *["add_mask"] * bool(spec.mask)):
        allow_in_place(sch, name)
        vectorize(sch, rows_innermost(sch, name)[-1], lanes)
