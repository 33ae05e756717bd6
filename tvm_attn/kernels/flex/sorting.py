"""The kernel that makes a block mask.

A task takes a square of blocks. It settles what it can by the mod's bounds, and evaluates the mod
on the pairs of the other blocks.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.flex.blocks import Blocks
from tvm_attn.kernels.flex.bounds import Side, settled_state
from tvm_attn.kernels.flex.mods import Known, Mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Status
from tvm_attn.parameters import FAULTED, HIDES, SHOWS
from tvm_attn.spec import KernelSpec

_FAULTS = 4  # This bit, beside SHOWS and HIDES, says that the mod has no value for some pair.
_SIDE = 16  # A task has so many blocks along each side.
_SORTED_ROWS = 32  # So many rows of a block are looked at together.


def sort_blocks(spec: KernelSpec) -> tirx.PrimFunc:
    def body(args: Arguments) -> None:
        blocks = Blocks(args)
        status = Status(args)
        mod = Mod(spec.mask_mod, args.mask_captures, spec.real)
        down = let("down", ir.ceil_div(args.queries, args.query_block * _SIDE))
        across = let("across", ir.ceil_div(args.keys, args.key_block * _SIDE))
        with ir.tasks(args.batch * args.heads * down * across) as task:
            strip, column = ir.divide(task, across)
            head, row = ir.divide(strip, down)
            b, h = ir.divide(head, args.heads)
            _Square(blocks, status, mod.given(b=b, h=h), b, h, column * _SIDE).sort(row * _SIDE)

    return ir.kernel(spec.op, body)


class _Square:
    """These are a task's blocks, whose states start at 0. `first` is its first key block."""

    def __init__(
        self, blocks: Blocks, status: Status, known: Known, b: Expr, h: Expr, first: Expr
    ) -> None:
        self.args = args = blocks.args
        self.blocks = blocks
        self.status = status
        self.known = known
        self.b = b
        self.h = h
        self.first = let("first_block", first)
        self.width = _count(args.keys, args.key_block, self.first)

    def sort(self, first_row: Expr) -> None:
        args = self.args
        rows = Side(self.known, "i", first_row, _SIDE, args.query_block, args.queries)
        keys = Side(self.known, "j", self.first, _SIDE, args.key_block, args.keys)
        settled = ir.allocate("settled", (_SIDE,), "int32")
        has_open = ir.variable("has_open", "int32")
        with ir.loop("query_block", _count(args.queries, args.query_block, first_row)) as r:
            with ir.row(_SIDE) as n:
                assign(settled[n], settled_state(self.known, rows, r, keys, n))
            query = let("first_query", (first_row + r) * args.query_block)
            start = let("states", self.blocks.row(self.b, self.h, query) + self.first)
            assign(has_open, 0)
            with ir.loop("block", self.width) as n:
                assign(self.blocks.states.data[start + n], settled[n].astype("uint8"))
                assign(has_open, has_open | settled[n].equal(0).astype("int32"))
            last = let("last", tirx.min(query + args.query_block, args.queries) - 1)
            with ir.when(has_open != 0):
                with ir.loop("rows", ir.quotient(last - query, _SORTED_ROWS) + 1) as n:
                    with ir.stage("rows"):
                        self._visit(settled, start, query + n * _SORTED_ROWS, last)

    def _visit(self, settled: Buffer, states: Expr, first: Expr, last: Expr) -> None:
        """Add what some rows see to the states of the blocks that are not settled."""
        blocks = self.blocks
        known = self.known
        of_row = known.for_rows(_SORTED_ROWS, lambda i: {"i": tirx.min(first + i, last)})
        found = ir.allocate("found", (_SORTED_ROWS,), "int32")
        state = ir.variable("state", "int32")
        with ir.loop("block", self.width) as block:
            assign(state, blocks.state(states, block))
            may_change = tirx.any(state != SHOWS | HIDES, known.mod.can_fault)
            with ir.when(tirx.all(settled[block].equal(0), may_change)):
                with ir.row(_SORTED_ROWS) as i:
                    assign(found[i], 0)
                start = let("start", (self.first + block) * blocks.size)
                with ir.loop("key", tirx.min(self.args.keys - start, blocks.size)) as j:
                    of_key = known.given(j=start + j)
                    with known.mod.lanes(_SORTED_ROWS) as i:
                        result = of_key.given(of_row(i)).result
                        flag = tirx.Select(result.expr, like(state, SHOWS), like(state, HIDES))
                        if result.fault is not None:
                            flag = tirx.Select(result.fault, like(state, _FAULTS), flag)
                        assign(found[i], found[i] | flag)
                with ir.loop("row", _SORTED_ROWS) as i:
                    assign(state, state | found[i])
                self.status.refuse(state >= _FAULTS, FAULTED)
                assign(blocks.states.data[states + block], state.astype("uint8"))


def _count(length: Expr, size: Expr, first: Expr) -> Expr:
    """Returns a task's blocks along one side, from the block `first` on."""
    return ir.opaque("blocks", tirx.min(ir.ceil_div(length, size) - first, ir.index(_SIDE)))
