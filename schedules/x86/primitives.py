"""These are the transformations that all the CPU schedules share."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tvm import s_tir
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tvm_attn.kernels.tir import ir
from tvm_attn.schedules.x86 import microkernels
from tvm_attn.spec import KernelSpec
from tvm_attn.tiers import TIERS


def vector_lanes(spec: KernelSpec) -> int:
    return TIERS[spec.target].vector_bytes // (8 if spec.real == "float64" else 4)


def spread_tasks_and_rows(sch: s_tir.Schedule, lanes: int) -> None:
    """Run all tasks in parallel, and all row blocks in vectors of `lanes`."""
    for block in list(_blocks(sch, sch.get_sblock(ir.CALL))):
        name = sch.get(block).name_hint
        if name == ir.TASK:
            # Threads take tasks from a queue (see `lowering.py`), which balances uneven work.
            allow_in_place(sch, block)
            sch.parallel(sch.get_loops(block)[-1])
        elif name == ir.ROW:
            microkernels.vectorize(sch, sch.get_loops(block)[-1], lanes)


def _blocks(sch: s_tir.Schedule, parent: SBlockRV) -> Iterator[SBlockRV]:
    for child in sch.get_child_blocks(parent):
        yield child
        yield from _blocks(sch, child)


def loops(sch: s_tir.Schedule, name: str) -> list[LoopRV]:
    return list(sch.get_loops(sch.get_sblock(name)))


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def allow_in_place(sch: s_tir.Schedule, block: SBlockRV | str) -> None:
    """TVM takes any update in place for a dependence, but these touch one element each."""
    handle = sch.get_sblock(block) if isinstance(block, str) else block
    node = sch.get(handle)
    written = [region.source for region in node.writes]
    updated = [n for n, read in enumerate(node.reads) if any(map(read.source.same_as, written))]
    if updated:
        sch.unsafe_hide_buffer_access(handle, "read", updated)


def rows_innermost(sch: s_tir.Schedule, name: str) -> tuple[LoopRV, LoopRV]:
    *_, i, other = loops(sch, name)
    sch.reorder(other, i)
    return other, i


def lay_out(sch: s_tir.Schedule, writer: str, layout: Callable[..., tuple[ir.Expr, ...]]) -> None:
    """Reorder the buffer that the block `writer` writes. `layout` maps old indices to new ones."""
    sch.transform_layout(sch.get_sblock(writer), ("write", 0), layout)


def vectorize(sch: s_tir.Schedule, loop: LoopRV, lanes: int) -> None:
    """Cut a loop of any constant length into vectors, and unroll a few of them."""
    extent = int(sch.get(loop).extent)
    width = largest_divisor(extent, 2 * lanes if extent % lanes else lanes)
    _, vector, lane = sch.split(loop, [None, largest_divisor(extent // width, 8), width])
    sch.unroll(vector)
    sch.vectorize(lane)
