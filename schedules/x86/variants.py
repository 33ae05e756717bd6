"""Which schedules a kernel file holds, and how a call chooses among them."""

from __future__ import annotations

from typing import NamedTuple

from tvm import s_tir

from tvm_attn.kernels.row_kernels import row_kernel
from tvm_attn.kernels.rows import RowTiling
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.backward import schedule_backward
from tvm_attn.schedules.x86.forward import schedule_forward
from tvm_attn.schedules.x86.primitives import spread_tasks_and_rows, vector_lanes
from tvm_attn.schedules.x86.space import (
    BackwardDecisions,
    DecodeDecisions,
    ForwardDecisions,
    RowDecisions,
)
from tvm_attn.schedules.x86.split import head_lanes, schedule_split
from tvm_attn.spec import KernelSpec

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
    sch = s_tir.Schedule(row_kernel(spec, RowTiling(decisions.task_elements)))
    spread_tasks_and_rows(sch, vector_lanes(spec) * decisions.vectors)
    return sch
