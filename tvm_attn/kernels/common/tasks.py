"""A task is what one thread works on at a time. This is the plain way to cut a call into them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let

TASKS_PER_THREAD = 4  # This many are enough to even out the threads' loads.


class KeyRange(NamedTuple):
    """A task walks these keys: all of its sequence's, or one split. Tiles count from `start`."""

    start: Expr
    stop: Expr


@dataclass(frozen=True)
class Task:
    """A task owns `rows` rows of a KV head, from `first_row` on. A row is one query of one head."""

    context: Context
    sequence: Sequence
    kv_head: Expr
    first_row: Expr
    rows: Expr
    keys: KeyRange


class RowBlocks:
    """Each task takes a block of `size` rows, and all of their keys.

    `count` tasks cover the call. In a packed call, some of them may have no rows.
    """

    def __init__(self, context: Context, size: Expr) -> None:
        context.check_offsets()
        self.context = context
        self.size = let("task_rows", size)
        self._layout = context.args.kv_heads, context.group, self.size
        self.count = let("tasks", context.queries.count_blocks(*self._layout))

    @classmethod
    def for_threads(cls, context: Context, tiling: Tiling, most_strips: Expr) -> RowBlocks:
        """The blocks are as large as they can be while every thread has work."""
        if tiling.strips == 1:
            return cls(context, tiling.strip)
        args = context.args
        queries = context.queries
        share = ir.quotient(queries.total * args.heads, args.threads * TASKS_PER_THREAD)
        most_rows = tirx.min(share, ir.index(most_strips) * tiling.strip)
        return cls(context, even_block(queries.count * context.group, most_rows, tiling))

    def task(self, n: Expr) -> Task:
        block = self.context.queries.locate_block(n, *self._layout)
        sequence = self.context.sequence(block.batch)
        first = let("first_row", block.number * self.size)
        rows = let("rows", tirx.min(sequence.rows - first, self.size))
        keys = KeyRange(ir.index(0), sequence.keys)
        return Task(self.context, sequence, block.kv_head, first, rows, keys)


def even_block(rows: Expr, most_rows: Expr, tiling: Tiling) -> Expr:
    """Returns the rows in a block, such that blocks are whole strips and the last is no stub."""
    most_strips = ir.clamp(ir.quotient(most_rows, tiling.strip), 1, tiling.strips)
    return evened(ir.ceil_div(rows, tiling.strip), most_strips) * tiling.strip


def evened(total: Expr, most: Expr) -> Expr:
    """Returns the smallest part, at least 1, that cuts `total` into no more parts than `most`."""
    total = ir.opaque("total", tirx.max(total, ir.index(1)))
    return ir.opaque("part", ir.ceil_div(total, ir.opaque("parts", ir.ceil_div(total, most))))
