"""Results over disjoint sets of keys are merged here, for split-KV and for `merge_states`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.rowwise.rows import RowTiling, each_item
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import exp
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, floats
from tvm_attn.spec import FLOAT_DTYPES, MAX_HEAD_DIM


class Merged:
    """This is the online softmax of one row of `width` columns, which has seen no key at first."""

    def __init__(self, real: str, width: Expr, room: int) -> None:
        self.width = width
        self.weighted = ir.allocate("merged", (room,), real)
        self.state = softmax.RowState(ir.variable("maximum", real), ir.variable("total", real))
        self._factor = ir.variable("factor", real)
        self._out_factor = ir.variable("kept", real)
        self.state.clear()
        assign(self._out_factor, 1)
        with ir.row(width) as d:
            assign(self.weighted[d], 0)

    @contextmanager
    def adding(self, row_max: Expr, row_sum: Expr) -> Iterator[Callable[[Expr, Expr], None]]:
        """Take in a part, given its weighted values through `add(column, value)`.

        A part that saw no key is never read, whatever it holds.
        """
        row_max = let("row_max", row_max)
        row_sum = let("row_sum", row_sum)
        # Only the sum tells: after a NaN logit, the maximum may be anything, -inf included.
        with ir.when(tirx.Not(row_sum.equal(ir.like(row_sum, 0)))):
            new_max = let("new_max", tirx.max(row_max, self.state.row_max))
            share = let("share", softmax.weight(row_max, new_max))
            self.state.absorb(new_max, row_sum * share, self._factor)
            factor = let("factor", self._factor)
            yield lambda d, value: assign(
                self.weighted[d], softmax.merge(self.weighted[d], factor, value * share)
            )

    def add_result(self, out: Operand, start: Expr, lse: Expr) -> None:
        """A finished result is a part whose weights, relative to its lse, sum to 1."""
        total = tirx.Select(lse.equal(ir.like(lse, -math.inf)), ir.like(lse, 0), ir.like(lse, 1))
        with self.adding(lse, total) as add:
            out.each_in_row(start, self.width, add)

    def add_parts(self, out: Operand, start: Expr, row_max: Expr, log_sum: Expr) -> None:
        """Take in a finished result whose lse comes in two parts."""
        total = let("total", exp(log_sum))
        with self.adding(row_max, total) as add:
            out.each_in_row(start, self.width, lambda d, value: add(d, value * total))

    def add_sink(self, sink: Expr) -> None:
        self.state.absorb_sink(let("sink", sink), self._out_factor)

    def store(self, out: Operand, start: Expr, scale: Expr | None = None) -> None:
        factor = let("normalizer", self.state.normalizer(self._out_factor))
        out.store_row(start, self.width, lambda d: softmax.output(self.weighted[d], factor), scale)


def merge_states(args: Arguments, real: str, tiling: RowTiling) -> None:
    outs, out = (Operand(args, name, floats(real)) for name in ("outs", "out"))
    lses = Operand(args, "lses", FLOAT_DTYPES)
    lse = Operand(args, "lse", [real])
    with each_item(args.rows, args.width * args.parts, tiling) as row:
        merged = Merged(real, args.width, MAX_HEAD_DIM)
        with ir.loop("part", args.parts) as p:
            merged.add_result(outs, outs.offset(p, row), lses.read(p, row, dtype=real))
        assign(lse.data[row], merged.state.lse())
        merged.store(out, out.offset(row))
