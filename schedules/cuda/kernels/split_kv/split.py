"""What a launch over splits is, and what one of its blocks works on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.schedules.cuda.kernels.pairs import Pairs
from tvm_attn.schedules.cuda.kernels.rows import Rows
from tvm_attn.schedules.cuda.kernels.split_kv.partials import Partials
from tvm_attn.schedules.cuda.kernels.split_kv.rule import Splits
from tvm_attn.schedules.cuda.kernels.tiles import Walk
from tvm_attn.schedules.cuda.threads import forget_thread, u32, wide


class Loop(NamedTuple):
    """One launch. Its blocks have `rows` rows each, of the sequences whose rows it `takes`.

    If it `can_finish`, it stores the output of rows that have a single split itself.
    """

    rows: int
    threads: int
    work: Callable[[Split], None]
    takes: Callable[[ir.Arguments, Expr], Expr] = lambda *_: tirx.const(True, "bool")
    can_finish: bool = False
    resident: int = 1  # So many of its blocks are to fit a multiprocessor's registers.

    def is_final(self, context: Context, splits: Splits) -> Expr:
        """Whether this loop stores the rows' output, so that they need no merge."""
        if not self.can_finish:
            return tirx.const(False, "bool")
        args = context.args
        return tirx.all(
            splits.has(0),
            tirx.Not(splits.has(1)),
            args.out_type.equal(TYPE_CODES[context.spec.dtype]),
            tirx.Not(Operand(args, "earlier", [context.real]).given),
        )


class Split(Rows):
    """A block's rows and one split of their keys."""

    def __init__(
        self,
        partials: Partials,
        loop: Loop,
        pairs: Pairs,
        splits: Splits,
        block: Expr,
        number: Expr,
    ) -> None:
        forget_thread()
        self.partials = partials
        self.loop = loop
        self.number = number
        self.is_final = loop.is_final(pairs.context, splits)
        first = let("first_row", block * loop.rows)
        count = let("count", tirx.min(pairs.sequence.rows - first, ir.index(loop.rows)))
        if pairs.context.spec.is_packed:  # Beside a plan's state, its upper half would spill.
            count = wide(let("count", u32(count)))
        super().__init__(pairs, first, count)
        edge = let("edge", splits.start + number * splits.size)
        start, stop = self.keys
        self.keys = (
            let("start", tirx.max(edge, start)),
            let("stop", tirx.min(edge + splits.size, stop)),
        )

    def walk(self, size: int) -> Walk:
        return self.walk_from(self.keys[0], size)

    def locate(self, key: Expr) -> tuple[Expr, Expr, Expr]:
        page, slot, _ = self.context.kv.locate(self.sequence, let("key", key))
        return page, self.pairs.kv_head, slot

    def result(self, row: Expr) -> Expr:
        """Returns where a row's partial result over this split starts."""
        row = self.first + wide(row)
        return self.partials.start(self.sequence, self.pairs.kv_head, row, self.number)
