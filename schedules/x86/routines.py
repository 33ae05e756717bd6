"""Which scheduled functions make up a kernel's file on the CPU."""

from __future__ import annotations

from typing import NamedTuple

from tvm import s_tir, tirx

from tvm_attn.kernels.common.splits import SplitRule
from tvm_attn.kernels.decode.phases import Phases
from tvm_attn.kernels.decode.plan import FewRowTiling, Loops
from tvm_attn.kernels.int8.static import quantized
from tvm_attn.kernels.rowwise.catalog import row_kernel
from tvm_attn.kernels.rowwise.rows import RowTiling
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.backward import schedule_backward
from tvm_attn.schedules.x86.dots import dot_for
from tvm_attn.schedules.x86.few_rows import VectorProducts
from tvm_attn.schedules.x86.forward import schedule_tiled, tiling_for
from tvm_attn.schedules.x86.primitives import spread_tasks_and_rows, vector_lanes
from tvm_attn.schedules.x86.space import (
    FEW_ROW_STRIP,
    MOST_FEW_ROWS,
    BackwardDecisions,
    DecodeDecisions,
    ForwardDecisions,
    IntegerDecisions,
    RowDecisions,
)
from tvm_attn.spec import KernelSpec

_FEW_ROW_STRIPS = 16
_PARTITION = 512  # keys in a split, for a kernel that has no decision on it


class Routine(NamedTuple):
    """A call runs a kernel's routines in order."""

    schedule: s_tir.Schedule
    shrinks_sums: bool = False  # The schedule has cut a local buffer into register tiles.
    joins: bool = False  # Its tasks follow those of the routine before, in the same launch.


def routines(spec: KernelSpec, own: Decisions, *more: Decisions) -> list[Routine]:
    """The decisions go with `spec.tuned_as()`. Tuning passes only the first."""
    match own:
        case RowDecisions():
            function = row_kernel(spec, RowTiling(own.task_elements))
            return [_plain(function, vector_lanes(spec) * own.vectors)]
        case BackwardDecisions():
            return [Routine(schedule_backward(spec, own), shrinks_sums=True)]
        case IntegerDecisions() if spec.family == "quantized":
            function = quantized(spec, tiling_for(spec, own))
            return [Routine(schedule_tiled(function, spec, own), shrinks_sums=True)]
        case DecodeDecisions():
            return _attention(spec, own.for_tiled_walk(spec), own)
    decoding = next(iter(more), None)
    assert isinstance(own, ForwardDecisions) and isinstance(decoding, DecodeDecisions | None)
    return _attention(spec, own, decoding)


def _attention(
    spec: KernelSpec, tiled: ForwardDecisions, decoding: DecodeDecisions | None
) -> list[Routine]:
    tiling = tiling_for(spec, tiled)
    lanes = vector_lanes(spec)
    keys = decoding.partition if decoding else _PARTITION
    splits = SplitRule(keys, most_splits=256, most_results=2**15)
    few_rows = _few_row_tiling(spec, decoding, tiling.strip) if decoding else None
    phases = Phases(spec, Loops(splits, tiling, few_rows))
    found = [_plain(phases.centres(), lanes)] if spec.family == "dynamic" else []
    found.append(_plain(phases.plan(), lanes))
    found.append(Routine(schedule_tiled(phases.tiled_tasks(), spec, tiled), shrinks_sums=True))
    if decoding and few_rows:
        function = phases.few_row_tasks(lambda x: VectorProducts(x, few_rows, decoding))
        found.append(_plain(function, lanes)._replace(joins=True))
    return [*found, _plain(phases.merge(), lanes)]


def _few_row_tiling(spec: KernelSpec, decisions: DecodeDecisions, tiled_strip: int) -> FewRowTiling:
    """With more than `most_rows`, copying tiles pays even though a strip is not full. That is so
    sooner where the tiled walk has a dot instruction."""
    dot = dot_for(spec)
    most_rows = tiled_strip * 3 // 4
    if dot and not spec.has_integer_cache:  # Both loops have that cache's instructions.
        most_rows = tiled_strip // 2 if dot.depths == 1 else FEW_ROW_STRIP
    return FewRowTiling(
        strip=FEW_ROW_STRIP,
        strips=_FEW_ROW_STRIPS,
        key_tile=decisions.key_tile,
        most_rows=min(most_rows, MOST_FEW_ROWS),
        takes_prefix=dot is None,
    )


def _plain(function: tirx.PrimFunc, lanes: int) -> Routine:
    schedule = s_tir.Schedule(function)
    spread_tasks_and_rows(schedule, lanes)
    return Routine(schedule)
