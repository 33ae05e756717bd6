"""What all tasks of one call share: the tiling, the arguments and the objects the spec selects."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common.scores import make_score
from tvm_attn.kernels.common.sequences import Packed, Sequence, Strided
from tvm_attn.kernels.common.visibility import make_mask
from tvm_attn.kernels.flex.blocks import Blocks
from tvm_attn.kernels.flex.mods import make_mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import UNBOUNDED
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
    head_multiple: int = 1  # of the rows of integer q, which are filled up with zeros
    depth: int = 1  # the terms that one instruction sums. Above 1, tiles hold narrow entries
    depths: int = 1  # a matrix instruction sums so many times that, so rows are filled with zeros
    prefetch: int = 0  # the level of the cache that rows are fetched into, if any

    @property
    def terms(self) -> int:
        """Every product sums a multiple of this."""
        return self.depth * self.depths

    @property
    def spare_keys(self) -> int:
        """Room after a tile for a last group of keys, unless steps take whole tiles."""
        return self.key_group * (self.key_multiple < self.key_tile)

    def keys_to_load(self, count: Expr) -> Expr:
        return count + self.spare_keys if self.spare_keys else self.key_tile


class Call:
    def __init__(
        self, spec: KernelSpec, tiling: Tiling, args: ir.Arguments, most_strips: Expr = UNBOUNDED
    ) -> None:
        self.spec, self.tiling, self.args = spec, tiling, args
        self.element, self.real = ELEMENTS[spec.dtype], spec.real
        self.q, self.k = (Operand(args, name, [spec.dtype], spec.head_dim) for name in ("q", "k"))
        self.v, self.out = (
            Operand(args, name, [spec.dtype], spec.value_dim) for name in ("v", "out")
        )
        self.mask = make_mask(args, spec.mask, self.real)
        self.score = make_score(args, spec.softcap, self.real)
        self.score_mod = make_mod(args, "score", spec.score_mod, self.real)
        self.mask_mod = make_mod(args, "mask", spec.mask_mod, self.real)
        self.blocks = Blocks(args) if spec.mask_mod else None
        self.group = ir.let("group", ir.quotient(args.heads, args.kv_heads))
        self.source = (Packed if spec.is_packed else Strided)(args, self.group)
        self.task_rows = ir.let("task_rows", self._strips_per_task(most_strips) * tiling.strip)

    def count_tasks(self) -> Expr:
        return self.source.count_tasks(self.task_rows)

    def rows_of(self, sequence: Sequence) -> tuple[Expr, Expr]:
        """A task's first row, and how many it has. That may be 0 or less."""
        first = ir.let("first_row", sequence.block * self.task_rows)
        rest = sequence.queries * self.group - first
        return first, ir.let("count", tirx.min(rest, self.task_rows))

    def _strips_per_task(self, most: Expr) -> Expr:
        """As many as fit while every thread has work, evened out so that no task is a stub."""
        strip, source = self.tiling.strip, self.source
        # The backward kernel's sums over tasks must not depend on the threads.
        if self.spec.family == "backward" or self.tiling.strips == 1:
            return ir.index(self.tiling.strips)
        share = ir.quotient(source.all_rows, self.args.threads * (strip * _TASKS_PER_THREAD))
        strips = ir.let("all_strips", tirx.max(ir.ceil_div(source.rows, strip), ir.index(1)))
        most = ir.clamp(tirx.min(share, ir.index(most)), 1, self.tiling.strips)
        return ir.ceil_div(strips, ir.ceil_div(strips, most))
