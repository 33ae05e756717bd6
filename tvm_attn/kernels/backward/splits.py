"""Split-KV in the backward pass, for a sequence whose rows alone would make few tasks.

Each split has its own keys, and so its own part of dk and dv. It leaves a partial dq in shared
memory, and a last launch sums those in the order of their keys. As in the forward pass, the edges
follow from the sequence's own sizes, and not from the batch or the threads.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.tasks import KeyRange, RowBlocks, Task
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, SharedMemory

_MOST_TASKS = 256  # Splitting makes at most so many tasks of a sequence.
_FREE_ELEMENTS = 2**21  # A sequence's partial dq has no more than these, or than its dk.
# Each split loads its rows again. So it has 4 keys for each row of all heads, within these limits.
_KEYS_PER_ROW = 4
_FEWEST_KEYS = 512, 2048
_MERGED_ROWS = 4  # A task sums the partial dq of so many rows.


class BackwardSplits:
    """No sequence of the call has more than `most` splits."""

    def __init__(self, blocks: RowBlocks, key_tile: int, shared: SharedMemory) -> None:
        self.context = context = blocks.context
        self._blocks = blocks
        self._key_tile = key_tile
        # Each sequence's partial results start here, and lie by split, KV head and row.
        self._starts = shared.take("starts", context.args.batch, "int64")
        shared.require()
        most, rows = ir.variable("most_splits"), ir.variable("partial_rows")
        assign(most, 1)
        assign(rows, 0)
        with ir.loop("sequence", context.status.if_clear(context.args.batch)) as b:
            sequence = context.sequence(b)
            count = self.count(sequence)
            assign(self._starts[b], rows)
            with ir.when(count > 1):
                assign(most, tirx.max(most, count))
                assign(rows, rows + count * context.args.kv_heads * sequence.rows)
        self.most = let("splits", most)
        self._partials = shared.take("partials", rows * context.q.width, context.real)

    def count(self, sequence: Sequence) -> Expr:
        return ir.opaque("splits", tirx.max(ir.ceil_div(sequence.keys, self._size(sequence)), 1))

    def range_of(self, sequence: Sequence, split: Expr) -> KeyRange:
        size = self._size(sequence)
        stop = tirx.min((split + 1) * size, sequence.keys)
        return KeyRange(ir.opaque("edge", split * size), ir.opaque("end", stop))

    def store(self, rows: Rows, split: Expr, s: Expr, dq: Buffer) -> None:
        """Store the partial dq of strip `s`."""
        with ir.loop("row", rows.real_rows(s)) as i:
            start = self._start(rows.task, split, s * rows.strip + i)
            with ir.row(self.context.q.width) as d:
                assign(self._partials[start + d], dq[s, i, d])

    def merge(self) -> None:
        """Sum and store the dq of the sequences that have several splits."""
        status = self.context.status
        parts = let("parts", ir.ceil_div(self._blocks.size, _MERGED_ROWS))
        tasks = status.if_clear(tirx.Select(self.most > 1, self._blocks.count * parts, ir.index(0)))
        status.limit_threads(tasks)
        with ir.tasks(tasks) as n:
            block, part = ir.divide(n, parts)
            task = self._blocks.task(block)
            count = self.count(task.sequence)
            rows = ir.clamp(task.rows - part * _MERGED_ROWS, 0, _MERGED_ROWS)
            with ir.when(count > 1), ir.loop("row", rows) as i:
                self._merge_row(task, let("row", part * _MERGED_ROWS + i), count)

    def _merge_row(self, task: Task, row: Expr, splits: Expr) -> None:
        context = self.context
        width = context.q.width
        total = ir.allocate("total", (width,), context.real)
        with ir.row(width) as d:
            assign(total[d], 0)
        with ir.loop("split", splits) as split:
            start = self._start(task, split, row)
            with ir.row(width) as d:
                assign(total[d], total[d] + self._partials[start + d])
        head, query = context.head_and_query(task.kv_head, task.first_row + row)
        dq = Operand(context.args, "dq", [context.spec.dtype])
        offset = dq.offset(task.sequence.batch, head, task.sequence.first_query + query)
        scale = let("scale", context.args.scale.astype(context.real))
        dq.store_row(offset, width, lambda d: total[d] * scale)

    def _size(self, sequence: Sequence) -> Expr:
        """Returns the keys in a split, which are whole tiles."""
        kv_heads = self.context.args.kv_heads
        blocks = tirx.max(ir.ceil_div(sequence.rows, self._blocks.size) * kv_heads, 1)
        fewest = ir.clamp(sequence.rows * kv_heads * _KEYS_PER_ROW, *_FEWEST_KEYS)
        count = tirx.min(ir.quotient(sequence.keys, fewest), ir.quotient(_MOST_TASKS, blocks))
        width = kv_heads * self.context.q.width
        room = tirx.max(sequence.keys * width, ir.index(_FREE_ELEMENTS))
        count = tirx.min(count, ir.quotient(room, tirx.max(sequence.rows * width, 1)))
        keys = ir.ceil_div(tirx.max(sequence.keys, 1), ir.opaque("count", tirx.max(count, 1)))
        return ir.opaque("split_size", ir.round_up(keys, self._key_tile))

    def _start(self, task: Task, split: Expr, row: Expr) -> Expr:
        head = split * self.context.args.kv_heads + task.kv_head
        own = head * task.sequence.rows + task.first_row + row
        return let("partial", (self._starts[task.sequence.batch] + own) * self.context.q.width)
