"""The CPU schedule of a product, and of the logits that all tiled kernels start from."""

from __future__ import annotations

from tvm import s_tir
from tvm.s_tir.schedule import LoopRV

from tvm_attn.schedules.x86 import amx, microkernels, narrow
from tvm_attn.schedules.x86.dots import Dot, intrinsic
from tvm_attn.schedules.x86.primitives import (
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
    runs, unrolled, pair = sch.split(k, [None, unroll, dot.depth if dot else 1])
    sch.reorder(tiles, runs, unrolled, row, vector, lane, pair)
    for loop in (_follow(sch, epilogue, tiles, lanes), unrolled, row, vector):
        sch.unroll(loop)
    if not dot:
        sch.vectorize(lane)
    clear = sch.decompose_reduction(product, runs)
    sch.vectorize(sch.get_loops(clear)[-1])
    if dot:
        sch.tensorize(lane, intrinsic(dot))
    narrow.mark(sch, runs, vector)
    microkernels.fence(sch, runs)
    microkernels.peel_remainder(sch, tiles)


def _follow(sch: s_tir.Schedule, epilogue: str, tiles: LoopRV, lanes: int) -> LoopRV:
    """Move the epilogue into the loop over `tiles`, and return its loop over a tile's rows."""
    allow_in_place(sch, epilogue)
    sch.reverse_compute_at(sch.get_sblock(epilogue), tiles, preserve_unit_loops=True)
    rows, along = rows_innermost(sch, epilogue)
    vectorize(sch, along, lanes)
    return rows


def arrange_across_keys(sch: s_tir.Schedule, copy: str, dot: Dot) -> None:
    """Lay out a tile so that the keys that one instruction sums lie side by side."""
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
    lanes = vector_lanes(spec)
    depth = dot.depth if dot else 1
    # Tiles are laid out with rows innermost, or just outside the entries that a dot sums.
    lay_out(sch, "load_q", lambda s, i, d: (s, d // depth, i, d % depth))
    lay_out(sch, "score", lambda i, j: (j, i))
    if spec.mask:
        lay_out(sch, "arrange_mask", lambda i, j: (j, i))

    # Memory is read along the head or the keys, so those copies transpose their data in registers.
    microkernels.transpose(sch, loops(sch, "load_q")[-2], lanes, depth)
    if spec.mask:
        microkernels.transpose(sch, loops(sch, "arrange_mask")[0], lanes)

    unroll = largest_divisor(-(-spec.head_dim // depth), decisions.qk_unroll)
    schedule_product(sch, "qk", "score", decisions.key_rows, lanes, unroll, dot, "logits")
    for name in ("hide", "add_mask") if spec.mask else ("hide",):
        allow_in_place(sch, name)
        vectorize(sch, rows_innermost(sch, name)[-1], lanes)
