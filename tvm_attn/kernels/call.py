"""What all tasks of one call share: the tiling, the arguments and the objects the spec selects."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels import ir
from tvm_attn.kernels.elements import ELEMENTS
from tvm_attn.kernels.ir import Expr
from tvm_attn.kernels.operands import Operand
from tvm_attn.kernels.scores import make_score
from tvm_attn.kernels.sources import SOURCES
from tvm_attn.kernels.visibility import make_mask
from tvm_attn.spec import KernelSpec

_TASKS_PER_THREAD = 4  # enough to even out the threads' loads


@dataclass(frozen=True)
class Tiling:
    """The sizes that a schedule chooses."""

    strip: int  # rows that step together
    strips: int  # the most strips in a task
    key_tile: int
    key_group: int = 1  # q.k is computed for this many keys at a time
    key_multiple: int = 1  # a step's keys start and end on a multiple of this; it divides the tile
    value_multiple: int = 1  # p.v's columns are rounded up to this, and the excess is dropped
    narrow: bool = False  # tiles and weights keep the input's dtype, for a dot instruction
    prefetch: bool = False


class Call:
    def __init__(self, spec: KernelSpec, tiling: Tiling, args: ir.Arguments) -> None:
        self.spec, self.tiling, self.args = spec, tiling, args
        self.element = element = ELEMENTS[spec.dtype]
        self.real = element.real
        self.tile_element = element if tiling.narrow else ELEMENTS[self.real]
        self.q, self.k = (Operand(args, name, [spec.dtype], spec.head_dim) for name in ("q", "k"))
        self.v, self.out = (
            Operand(args, name, [spec.dtype], spec.value_dim) for name in ("v", "out")
        )
        self.lse = Operand(args, "lse", [self.real])
        self.sinks = ir.memory(args.sinks, "float64")
        self.mask = make_mask(args, spec.mask, self.real)
        self.score = make_score(args, spec.softcap, self.real)
        self.group = ir.let("group", ir.quotient(args.heads, args.kv_heads))
        self.source = SOURCES[spec.op](args, self.group)
        self.task_rows = ir.let("task_rows", self._strips_per_task() * tiling.strip)

    def for_tile(self, stored: Expr) -> Expr:
        """An element of q, k or v, as a tile holds it."""
        return stored if self.tiling.narrow else self.element.widen(stored)

    def _strips_per_task(self) -> Expr:
        """As many as fit while every thread has work, evened out so that no task is a stub."""
        strip, source = self.tiling.strip, self.source
        share = ir.quotient(source.all_rows, self.args.threads * (strip * _TASKS_PER_THREAD))
        strips = ir.let("all_strips", tirx.max(ir.ceil_div(source.rows, strip), ir.index(1)))
        return ir.ceil_div(strips, ir.ceil_div(strips, ir.clamp(share, 1, self.tiling.strips)))
