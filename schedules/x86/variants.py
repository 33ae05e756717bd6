"""Which schedules a kernel file holds, and how a call chooses among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import s_tir, tirx

from tvm_attn.kernels.rowwise.catalog import row_kernel
from tvm_attn.kernels.rowwise.rows import RowTiling
from tvm_attn.kernels.tir.ir import Arguments, Expr
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.backward import schedule_backward
from tvm_attn.schedules.x86.dots import dot_for
from tvm_attn.schedules.x86.forward import schedule_forward, schedule_grouped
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
    suits: Callable[[Arguments], Expr] = lambda _: True  # the last variant takes any call
    shrinks_sums: bool = False  # the schedule cut a local buffer into register tiles


def variants(spec: KernelSpec, *decisions: Decisions) -> list[Variant]:
    """A call takes the first that suits it. Each of `decisions` brings its family's."""
    found: list[Variant] = []
    for one in decisions:
        match one:
            case BackwardDecisions():
                found.append(Variant(schedule_backward(spec, one), shrinks_sums=True))
            case ForwardDecisions():
                found.append(Variant(schedule_forward(spec, one), shrinks_sums=True))
            case DecodeDecisions():
                found[:0] = _split_variants(spec, one)
            case RowDecisions():
                found.append(Variant(_schedule_rows(spec, one)))
    return found


def _split_variants(spec: KernelSpec, decisions: DecodeDecisions) -> Iterator[Variant]:
    dot = dot_for(spec)
    # With more rows than these, copying tiles pays, and the forward kernel's steps are faster.
    few = 2 * max(head_lanes(spec, spec.head_dim), _STRIP)
    if dot:
        can_group, ungrouped = True, _STRIP if dot.depths > 1 else 2 * _STRIP
    else:
        can_group = spec.target == "avx2" and spec.dtype not in ("int8", "float64")
        ungrouped = 3 * _STRIP

    def is_grouped(args: Arguments) -> Expr:
        is_narrow = args.q_type.equal(TYPE_CODES[spec.dtype])
        # The rows of a shared prefix are a whole batch, whose size must not change the bits.
        is_prefix = tirx.all(tirx.Not(tirx.isnullptr(args.later)), args.partition_size > 0)
        is_many = tirx.Not(_has_at_most(args, ungrouped))
        pays = tirx.any(is_prefix, is_many) if dot else tirx.all(tirx.Not(is_prefix), is_many)
        return tirx.all(is_narrow, pays)

    def is_split(args: Arguments) -> Expr:
        is_asked = spec.op == "flex_attention" and args.partition_size > 0
        return tirx.any(_has_at_most(args, few), is_asked)

    if can_group and spec.op == "decode" and not (spec.score_mod or spec.mask_mod):
        yield Variant(schedule_grouped(spec, decisions), is_grouped, shrinks_sums=True)
    yield Variant(schedule_split(spec, decisions, 1), lambda args: _has_at_most(args, 1))
    yield Variant(schedule_split(spec, decisions, _STRIP), is_split)


def _has_at_most(args: Arguments, rows: int) -> Expr:
    """Queries times the heads in a group."""
    return args.queries * args.heads <= rows * args.kv_heads


def _schedule_rows(spec: KernelSpec, decisions: RowDecisions) -> s_tir.Schedule:
    sch = s_tir.Schedule(row_kernel(spec, RowTiling(decisions.task_elements)))
    spread_tasks_and_rows(sch, vector_lanes(spec) * decisions.vectors)
    return sch
