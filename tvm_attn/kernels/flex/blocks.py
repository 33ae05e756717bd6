"""A block mask: which blocks of pairs a mask mod shows, hides, or cuts through."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.flex.mods import Mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.parameters import FAULTED, HIDES, SHOWS
from tvm_attn.spec import KernelSpec

_FAULTS = 4  # This bit, beside SHOWS and HIDES, says that the mod has no value for some pair.
_SORTED_ROWS = 32  # So many rows of a block are looked at together.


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


def sort_blocks(spec: KernelSpec) -> tirx.PrimFunc:
    """Returns the kernel that makes a block mask, by evaluating the mask mod in each block."""

    def body(args: Arguments) -> None:
        blocks = Blocks(args)
        status = Status(args)
        mod = Mod(spec.mask_mod, args.mask_captures, spec.real)
        query_blocks = let("query_blocks", ir.ceil_div(args.queries, args.query_block))
        with ir.tasks(args.batch * args.heads * query_blocks) as task:
            head = let("head", ir.quotient(task, query_blocks))
            first = let("first_query", (task - head * query_blocks) * args.query_block)
            b, h = let("b", ir.quotient(head, args.heads)), let("h", ir.remainder(head, args.heads))
            last = let("last", tirx.min(first + args.query_block, args.queries) - 1)
            with ir.loop("rows", ir.quotient(last - first, _SORTED_ROWS) + 1) as r:
                with ir.stage("rows"):
                    _sort_rows(blocks, mod, status, b, h, first + r * _SORTED_ROWS, last)

    return ir.kernel(spec.op, body)


def _sort_rows(
    blocks: Blocks, mod: Mod, status: Status, b: Expr, h: Expr, first: Expr, last: Expr
) -> None:
    """Add what some rows see to their blocks' states, which start at 0."""
    args = blocks.args
    known = mod.given(b=b, h=h)
    of_row = known.for_rows(_SORTED_ROWS, lambda i: {"i": tirx.min(first + i, last)})
    row = let("row", blocks.row(b, h, first))
    found = ir.allocate("found", (_SORTED_ROWS,), "int32")
    state = ir.variable("state", "int32")
    with ir.loop("block", ir.ceil_div(args.keys, blocks.size)) as block:
        assign(state, blocks.state(row, block))
        with ir.when(tirx.any(state != SHOWS | HIDES, mod.can_fault)):
            with ir.row(_SORTED_ROWS) as i:
                assign(found[i], 0)
            start = let("start", block * blocks.size)
            with ir.loop("key", tirx.min(args.keys - start, blocks.size)) as j:
                of_key = known.given(j=start + j)
                with mod.lanes(_SORTED_ROWS) as i:
                    result = of_key.given(of_row(i)).result
                    flag = tirx.Select(result.expr, like(state, SHOWS), like(state, HIDES))
                    if result.fault is not None:
                        flag = tirx.Select(result.fault, like(state, _FAULTS), flag)
                    assign(found[i], found[i] | flag)
            with ir.loop("row", _SORTED_ROWS) as i:
                assign(state, state | found[i])
            status.refuse(state >= _FAULTS, FAULTED)
            assign(blocks.states.data[row + block], state.astype("uint8"))
