"""A block mask: which blocks of pairs a mask mod shows, hides, or cuts through."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import HIDES, SHOWS


class Survey(NamedTuple):
    """Some rows may see the keys from `start` to `stop`. If they see none, the two are equal."""

    start: Expr
    stop: Expr
    hides: Expr  # This says whether any key between the two is hidden from any of the rows.


class Blocks:
    """This reads a block mask, in which each block has a state of the bits SHOWS and HIDES."""

    def __init__(self, args: Arguments) -> None:
        self.args = args
        self.states = Operand(args, "blocks", ["uint8"])
        self.size = args.key_block

    def of_query(self, query: Expr) -> Expr:
        return ir.narrow_quotient(query, self.args.query_block)

    def of_key(self, key: Expr) -> Expr:
        return ir.narrow_quotient(key, self.size)

    def row(self, b: Expr, h: Expr, query: Expr) -> Expr:
        """Returns where the states of a query's blocks start."""
        return self.states.offset(b, h, self.of_query(query))

    def state(self, row: Expr, block: Expr) -> Expr:
        return self.states.data[row + block].astype("int32")

    def bias(self, state: Expr, of_mod: Expr) -> Expr:
        """The mod decides only in a block that it cuts through."""
        whole = tirx.Select(state.equal(SHOWS), like(of_mod, 0), like(of_mod, -math.inf))
        return tirx.Select(state.equal(SHOWS | HIDES), of_mod, whole)

    def survey(self, row: Callable[[Expr], Expr], rows: Expr, start: Expr, stop: Expr) -> Survey:
        """Look at the blocks between `start` and `stop`. `row(i)` is where row i's states start."""
        low, high = ir.variable("low"), ir.variable("high")
        state, hides, has_gap = (ir.variable(x, "int32") for x in ("state", "hides", "has_gap"))
        assign(low, stop)
        assign(high, stop)
        assign(hides, 0)
        assign(has_gap, 0)
        first = let("first_block", self.of_key(start))
        with ir.when(start < stop), ir.loop("block", self.of_key(stop - 1) + 1 - first) as n:
            assign(state, 0)
            with ir.loop("row", rows) as i:
                assign(state, state | self.state(row(i), first + n))
            with ir.when(tirx.all(state.equal(HIDES), low < stop)):
                assign(has_gap, HIDES)
            with ir.when(state != HIDES):
                assign(low, tirx.min(low, tirx.max((first + n) * self.size, start)))
                assign(high, tirx.min((first + n + 1) * self.size, stop))
                assign(hides, hides | has_gap | (state & HIDES))
        return Survey(let("low", low), let("high", high), let("hides", hides != 0))
