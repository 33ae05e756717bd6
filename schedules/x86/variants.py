"""Which schedules a kernel file holds, and how a call chooses among them."""

from __future__ import annotations

from typing import NamedTuple

from tvm import s_tir

from tvm_attn.kernels import ir
from tvm_attn.kernels.activation import activation
from tvm_attn.kernels.append import write_cache
from tvm_attn.kernels.blocks import sort_blocks
from tvm_attn.kernels.convert import convert
from tvm_attn.kernels.merge import merge_states
from tvm_attn.kernels.padding import padding
from tvm_attn.kernels.rotary import rotary
from tvm_attn.kernels.rows import RowTiling
from tvm_attn.schedules.x86.backward import schedule_backward
from tvm_attn.schedules.x86.forward import schedule_forward
from tvm_attn.schedules.x86.primitives import spread_tasks_and_rows, vector_lanes
from tvm_attn.schedules.x86.space import (
    BackwardDecisions,
    Decisions,
    DecodeDecisions,
    ForwardDecisions,
    RowDecisions,
)
from tvm_attn.schedules.x86.split import head_lanes, schedule_split
from tvm_attn.spec import KernelSpec

_ROW_KERNELS = {
    body.__name__: body
    for body in (activation, convert, merge_states, padding, rotary, write_cache)
}
_STRIP = 4


class Variant(NamedTuple):
    schedule: s_tir.Schedule
    most_rows: int | None = None  # queries times the heads in a group; None for any number
    shrinks_sums: bool = False  # the schedule cut a local buffer into register tiles


def variants(spec: KernelSpec, *decisions: Decisions) -> list[Variant]:
    """A call takes the first that allows its rows. Each of `decisions` brings its family's."""
    found: list[Variant] = []
    for one in decisions:
        match one:
            case BackwardDecisions():
                found.append(Variant(schedule_backward(spec, one), shrinks_sums=True))
            case ForwardDecisions():
                found.append(Variant(schedule_forward(spec, one), shrinks_sums=True))
            case DecodeDecisions():
                # With more rows than this, copying tiles pays, and the forward schedule is faster.
                few = 2 * max(head_lanes(spec, spec.head_dim), _STRIP) if found else None
                strips = {1: 1, _STRIP: few}
                found[:0] = [Variant(schedule_split(spec, one, n), strips[n]) for n in strips]
            case RowDecisions():
                found.append(Variant(_schedule_rows(spec, one)))
    return found


def _schedule_rows(spec: KernelSpec, decisions: RowDecisions) -> s_tir.Schedule:
    if spec.op == "sort_blocks":
        sch = s_tir.Schedule(sort_blocks(spec))
    else:
        body, tiling = _ROW_KERNELS[spec.op], RowTiling(decisions.task_elements)
        sch = s_tir.Schedule(ir.kernel(spec.op, lambda args: body(args, spec.real, tiling)))
    spread_tasks_and_rows(sch, vector_lanes(spec) * decisions.vectors)
    return sch
