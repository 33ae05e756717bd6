"""Orders the backward kernel's tasks, so that their sums have the same bits on any threads.

Tasks that add to the same dk and dv form a chain, and each adds to a tile only after the one before
it has. The queue hands out one task of every chain before the next of any, so a task's predecessor
is always running or done, and with enough chains none waits.

A chain goes from the last rows to the first, so the band of keys only ever moves left along it. A
task thus knows for which keys it is the first, and for which the last.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.backward.splits import BackwardSplits
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import KeyRange, RowBlocks, even_block
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.kernels.tir.operands import Operand, SharedMemory
from tvm_attn.parameters import UNBOUNDED

DONE = UNBOUNDED
_TASKS_PER_SEQUENCE = 48  # Blocks shrink until a sequence has so many tasks, for a server's cores.
_FEWEST_ROWS = 256  # Smaller blocks would spend too long on loading tiles and handing them on.


class Axes(NamedTuple):
    """Tasks differ along these axes, and are numbered as the elements of such an array.

    The blocks of a packed call are those of all its sequences, so it has one `sequence`.
    """

    block: Expr
    sequence: Expr
    kv_head: Expr
    split: Expr


class Queue:
    """The queue holds all tasks of a call. A GPU does not split keys."""

    def __init__(self, context: Context, tiling: Tiling, shared: SharedMemory) -> None:
        self.context = context
        self.key_tile = tiling.key_tile
        args = context.args
        one = ir.index(1)
        self.row_blocks = blocks = RowBlocks(context, _block_rows(context, tiling))
        self.splits = (
            None if context.spec.is_cuda else BackwardSplits(blocks, tiling.key_tile, shared)
        )
        batch = one if context.spec.is_packed else args.batch
        self.sizes = Axes(
            block=let("blocks", ir.quotient(blocks.count, batch * args.kv_heads)),
            sequence=batch,
            kv_head=args.kv_heads,
            split=self.splits.most if self.splits else one,
        )
        self.tasks = let("tasks", blocks.count * self.sizes.split)
        # Each task has passed so many tiles.
        self.progress = shared.take("progress", self.tasks, "int64")

    def reset(self, tasks: Expr) -> None:
        with ir.each("task", tasks) as task:
            ir.assign(self.progress[task], 0)


def _block_rows(context: Context, tiling: Tiling) -> Expr:
    """The sums over tasks depend on this, so it reads neither the threads nor the batch."""
    if context.spec.is_packed or tiling.strips == 1:
        return tiling.strips * tiling.strip
    queries = context.args.queries
    share = ir.quotient(queries * context.args.heads, _TASKS_PER_SEQUENCE)
    return even_block(queries * context.group, tirx.max(share, _FEWEST_ROWS), tiling)


class Turn:
    """A turn is a task's place in its chain."""

    def __init__(self, queue: Queue, number: Expr) -> None:
        self.queue = queue
        self.number = number
        context = queue.context
        sizes = queue.sizes
        rest, split = ir.divide(number, sizes.split) if queue.splits else (number, ir.index(0))
        rest, kv_head = ir.divide(rest, sizes.kv_head)
        block, b = ir.divide(rest, sizes.sequence)
        self.place = Axes(block, b, kv_head, split)
        # Last rows go first. Under `causal` they see every key, and cost most.
        task = queue.row_blocks.task((b * sizes.kv_head + kv_head + 1) * sizes.block - 1 - block)
        self.splits = ir.index(1)
        if queue.splits:
            self.splits = queue.splits.count(task.sequence)
            task = replace(task, keys=queue.splits.range_of(task.sequence, split))
        self.task = task
        end_row = let("end_row", task.first_row + queue.row_blocks.size)
        closes = let("closes", task.first_row.equal(0))
        opens = let("opens", end_row >= task.sequence.rows)
        # The two ends of a chain also take the keys that no row sees.
        self._lower = self._overlap(task.first_row, closes, task.keys.start)
        self._upper = self._overlap(end_row, opens, task.keys.stop)
        # No later task of the chain goes past so many tiles.
        self.reach = let("reach", ir.ceil_div(self._upper.stop, queue.key_tile))
        has_rows = tirx.any(task.rows > 0, closes)
        self.has_work = let("has_work", tirx.all(has_rows, split < self.splits))
        # If the batch shares K or V, one chain runs through all of its sequences.
        args = context.args
        spans_batch = let(
            "spans_batch", tirx.any(args.dk_stride0.equal(0), args.dv_stride0.equal(0))
        )
        follows = tirx.any(tirx.Not(opens), tirx.all(spans_batch, b > 0))
        self._follows = let("follows", follows)
        chains = tirx.Select(spans_batch, ir.index(1), sizes.sequence) * sizes.kv_head * sizes.split
        self._before = let("before", number - chains)

    def ends(self, gradient: Operand) -> tuple[KeyRange, KeyRange]:
        """Returns the keys for which this task is the first to add to dk or dv, and the last."""
        is_own = gradient.strides[0] != 0
        b = self.place.sequence
        may_open = tirx.any(is_own, b.equal(0))
        may_close = tirx.any(is_own, b.equal(self.queue.sizes.sequence - 1))
        lower, upper = self._lower, self._upper
        firsts_stop = ir.opaque("firsts_stop", tirx.Select(may_open, upper.start, lower.start))
        lasts_start = ir.opaque("lasts_start", tirx.Select(may_close, lower.stop, upper.stop))
        return KeyRange(lower.start, firsts_stop), KeyRange(lasts_start, upper.stop)

    def wait(self, tiles: Expr) -> None:
        with ir.when(self._follows):
            ir.wait_for(self.queue.progress[self._before], tiles)

    def passed(self, tiles: Expr) -> None:
        """Publish this task's progress.

        The task has to `wait` for as many tiles first, so that it speaks for the whole chain.
        Before DONE, it is enough to wait for its `reach`.
        """
        ir.publish(self.queue.progress[self.number], tiles)

    def _overlap(self, row: Expr, is_end: Expr, end: Expr) -> KeyRange:
        """Returns the keys that the blocks on both sides of `row` walk, from a tile's edge on."""
        task = self.task
        band = task.sequence.band
        group = task.context.group
        stop = ir.opaque("stop", ir.clamp(band.stop(ir.quotient(row - 1, group)), *task.keys))
        start = ir.clamp(band.start(ir.quotient(row, group)), task.keys.start, stop)
        start = ir.round_down(ir.opaque("start", start), self.queue.key_tile)
        return KeyRange(*(ir.opaque("edge", tirx.Select(is_end, end, x)) for x in (start, stop)))
