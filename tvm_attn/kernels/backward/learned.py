"""The gradients of learned tensors: a mask, and the tables that a score mod loads.

Many tasks may add to one element, as they do for `table[i - j]`, and the order of those sums must
not depend on the threads. So the tasks are dealt round to some copies of the gradient, whose number
follows from the call's sizes. The tasks of one copy take turns, and a last launch sums the copies.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.backward.ordering import DONE, Axes, Queue, Turn
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, SharedMemory
from tvm_attn.parameters import TAKES_TURNS
from tvm_attn.spec import FLOAT_KINDS

MASK = -1  # The gradients of tables go by the numbers of their loads, and the mask's by this.
_MOST_COPIES = 256
_ELEMENTS_PER_SEQUENCE = 2**21  # The further copies have no more for each sequence.
_MOST_ELEMENTS = 2**23  # Those of a gradient that the batch shares have no more in all.
_PAIRS_PER_ELEMENT = 8  # With so many pairs for each element, clearing and summing cost little.
_TASK_ELEMENTS = 2**16  # A task clears or sums so many.
_LINE = 16  # Copies start on a cache line, so that no two threads write to one.


class Gradient(NamedTuple):
    """This is a dense tensor of the caller's, to which the kernel adds."""

    address: Expr  # This is 0 if the caller wants no such gradient.
    elements: Expr


def learned_gradients(context: Context) -> dict[int, Gradient]:
    args = context.args
    found = {}
    if context.spec.mask not in (None, "bool"):
        dmask = Operand(args, "dmask", [context.real])
        last = dmask.offset(args.batch - 1, args.heads - 1, args.queries - 1, args.keys - 1)
        elements = tirx.Select(args.keys > 0, last + 1, ir.index(0))
        found[MASK] = ir.address_of(dmask.data[ir.index(0)]), elements
    if mod := context.score_mod:
        addresses = ir.memory(args.table_gradients, "int64")
        loads = [(n, x) for n, x in enumerate(mod.program) if x.op == "load"]
        for m, (n, load) in enumerate(loads):
            if load.kind in FLOAT_KINDS:
                shape = (mod.word(n, 1 + axis) for axis in range(len(load.operands)))
                found[n] = addresses[ir.index(m)], ir.index(math.prod(shape))
    return {
        n: Gradient(let("address", address), tirx.Select(address != 0, elements, ir.index(0)))
        for n, (address, elements) in found.items()
    }


class Copies:
    """There are `count` copies of the gradients. The first is the caller's own."""

    def __init__(self, queue: Queue, gradients: dict[int, Gradient], shared: SharedMemory) -> None:
        self.queue = queue
        self.context = context = queue.context
        self.gradients = gradients
        self._starts = {}
        self._size = ir.index(0)
        for n, gradient in self.gradients.items():
            self._starts[n] = self._size
            self._size = ir.opaque("size", self._size + ir.round_up(gradient.elements, _LINE))
        # So many tasks along each axis may add to the same element.
        axes = zip(_meets_along(queue), queue.sizes, strict=True)
        self.sharers = Axes(
            *(ir.opaque("sharers", tirx.Select(x, n, ir.index(1))) for x, n in axes)
        )
        affordable = 1 + self._affordable()
        count = tirx.min(math.prod(self.sharers), affordable)
        self.count = ir.opaque("copies", ir.clamp(count, 1, _MOST_COPIES))
        self._further = ir.opaque("further", (self.count - 1) * self._size)
        self._data = shared.take("copies", self._further, context.real)

    def _affordable(self) -> Expr:
        """Returns how many further copies are worth their memory.

        If each sequence has its own gradients, the batch must not count, or it would change them.
        """
        args = self.context.args
        is_shared = args.shares_batch != 0
        pairs = args.heads * args.queries * args.keys
        room = tirx.min(ir.quotient(pairs, _PAIRS_PER_ELEMENT), _ELEMENTS_PER_SEQUENCE)
        room = tirx.Select(is_shared, tirx.min(room * args.batch, _MOST_ELEMENTS), room)
        owners = ir.opaque("owners", tirx.Select(is_shared, ir.index(1), tirx.max(args.batch, 1)))
        size = sum(
            ir.round_up(ir.quotient(x.elements, owners), _LINE) for x in self.gradients.values()
        )
        return ir.quotient(room, ir.opaque("size", tirx.max(size, 1)))

    def address(self, n: int, copy: Expr) -> Expr:
        """Returns where a copy of gradient n lies, or 0 if the caller does not want it."""
        own = self.gradients[n].address
        further = ir.address_of(self._data[self._start(n, copy)])
        return let("address", tirx.Select(tirx.all(own != 0, copy > 0), further, own))

    def clear(self) -> None:
        with ir.tasks(self._launch(self._further, _TASK_ELEMENTS)) as task:
            first = let("first", task * _TASK_ELEMENTS)
            with ir.row(ir.opaque("width", tirx.min(self._further - first, _TASK_ELEMENTS))) as d:
                assign(self._data[first + d], 0)

    def add_up(self) -> None:
        """Add the further copies to the caller's, in their order."""
        part = ir.opaque("part", ir.round_up(ir.quotient(_TASK_ELEMENTS, self.count), _LINE))
        with ir.tasks(self._launch(tirx.min(self._size, self._further), part)) as task:
            for n, gradient in self.gradients.items():
                edge = let("edge", task * part - self._starts[n])
                first = ir.opaque("first", tirx.max(edge, 0))
                width = ir.opaque("width", tirx.min(edge + part, gradient.elements) - first)
                total = ir.memory_at(gradient.address, self.context.real)
                with ir.when(width > 0), ir.loop("copy", self.count - 1) as copy:
                    start = ir.opaque("start", self._start(n, copy + 1) + first)
                    with ir.row(width) as d:
                        assign(total[first + d], total[first + d] + self._data[start + d])

    def _start(self, n: int, copy: Expr) -> Expr:
        return (copy - 1) * self._size + self._starts[n]

    def _launch(self, elements: Expr, part: Expr) -> Expr:
        """Returns the tasks that take `part` elements each, and wakes no more threads."""
        tasks = self.context.status.if_clear(ir.ceil_div(elements, part))
        self.context.status.limit_threads(tasks)
        return tasks


def _meets_along(queue: Queue) -> Axes:
    """Says for each axis whether tasks that differ along it may add to the same element."""
    context = queue.context
    args = context.args
    meets = args.takes_turns != TAKES_TURNS["sums"]
    # A mask keeps blocks apart by their queries, unless the heads of one query fall into two.
    has_whole_queries = ir.remainder(queue.row_blocks.size, context.group).equal(0)
    has_own_rows = tirx.all(
        args.dmask_stride2 != 0, tirx.any(args.dmask_stride1 != 0, has_whole_queries)
    )
    return Axes(
        block=tirx.all(meets, tirx.Not(has_own_rows)),
        sequence=tirx.all(meets, args.shares_batch != 0),
        kv_head=tirx.all(meets, args.shares_heads != 0),
        split=args.takes_turns.equal(TAKES_TURNS["task"]),
    )


class Copy:
    """A task adds to this copy, after the task that has had it before."""

    def __init__(self, copies: Copies, turn: Turn) -> None:
        queue = copies.queue
        self._order = queue.context.args.takes_turns
        self._progress = queue.progress
        axes = list(zip(turn.place, copies.sharers, queue.sizes, strict=True))
        # The rank counts the tasks that may add to the same elements and come earlier.
        rank = ir.index(0)
        for index, sharers, _ in axes:
            rank = ir.opaque("rank", rank * sharers + ir.remainder(index, sharers))
        copy = ir.opaque("copy", ir.remainder(rank, copies.count))
        self.addresses = {n: copies.address(n, copy) for n in copies.gradients}
        self._follows = let("follows", rank >= copies.count)
        # The task before has the rank `count` lower. Its digits along the shared axes, and this
        # task's along the others, give its number in the queue.
        earlier_rank = tirx.max(rank - copies.count, 0)
        self._before = ir.index(0)
        stride = ir.index(1)
        for index, sharers, size in reversed(axes):
            earlier_rank, moved = ir.divide(earlier_rank, sharers)
            own = tirx.Select(sharers > 1, moved, index)
            self._before = ir.opaque("before", self._before + own * stride)
            stride = stride * size

    def wait(self, tiles: Expr) -> None:
        """Wait until the copy is free for so many tiles.

        That takes the whole of the task before, unless each key has elements of its own.
        """
        by_tile = self._order.equal(TAKES_TURNS["tile"])
        with ir.when(self._follows):
            least = tirx.Select(by_tile, ir.index(tiles), ir.index(DONE))
            ir.wait_for(self._progress[self._before], least)
