"""Orders the backward kernel's tasks, so that their sums have the same bits on any threads.

Tasks that add to the same gradients form a chain, and each adds to a tile only after the one before
it has. The queue hands out one task of every chain before the next of any, so a task's predecessor
is always running or done, and with enough chains none waits.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import RowBlocks
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import UNBOUNDED

DONE = UNBOUNDED


class Chains:
    """A chain is a KV head of a sequence. It spans all heads or sequences if a gradient does."""

    def __init__(self, context: Context, tiling: Tiling) -> None:
        self.context = context
        args = context.args
        one = ir.index(1)
        # The blocks' size is fixed, since the sums over tasks must not depend on the threads.
        self.row_blocks = RowBlocks(context, tiling.strips * tiling.strip)
        self.tasks = self.row_blocks.count
        self.batch = one if context.spec.is_packed else args.batch
        self.sequences = let("sequences", tirx.Select(args.shares_batch != 0, self.batch, one))
        self.heads = let("heads", tirx.Select(args.shares_heads != 0, args.kv_heads, one))
        kv_heads = let("all_heads", self.batch * args.kv_heads)
        self.count = let("chains", ir.quotient(kv_heads, self.sequences * self.heads))
        self.blocks = let("blocks", ir.quotient(self.tasks, kv_heads))
        self.progress = ir.memory(args.shared, "int64")  # Each task has passed so many tiles.

    def reset(self, tasks: Expr) -> None:
        with ir.each("task", tasks) as task:
            ir.assign(self.progress[task], 0)


class Turn:
    """A turn is a task's place in its chain.

    The task may open its KV head's sums, or close them.
    """

    def __init__(self, chains: Chains, number: Expr) -> None:
        self.chains = chains
        self.number = number
        args = chains.context.args
        position, chain = ir.divide(number, chains.count)
        member, block = ir.divide(position, chains.blocks)
        chain_sequence, chain_head = ir.divide(chain, ir.quotient(args.kv_heads, chains.heads))
        own_sequence, own_head = ir.divide(member, chains.heads)
        head = (chain_sequence + own_sequence) * args.kv_heads + chain_head + own_head
        # Last rows go first. Under `causal` they see every key, and cost most.
        self.task = task = chains.row_blocks.task((head + 1) * chains.blocks - 1 - block)
        self.closes = let("closes", task.first_row.equal(0))
        self.opens = let("opens", task.first_row + chains.row_blocks.size >= task.sequence.rows)
        self.has_work = let("has_work", tirx.any(task.rows > 0, self.closes))
        self._follows = let("follows", tirx.any(tirx.Not(self.opens), member > 0))

    def ends(self, gradient: Operand) -> tuple[Expr, Expr]:
        """Whether this task is the first to add to dk or dv, and whether the last."""
        if self.chains.context.spec.is_packed:
            return self.opens, self.closes
        is_own = gradient.strides[0] != 0
        b = self.task.sequence.batch
        return (
            let("is_first", tirx.all(self.opens, tirx.any(is_own, b.equal(0)))),
            let("is_last", tirx.all(self.closes, tirx.any(is_own, b.equal(self.chains.batch - 1)))),
        )

    def wait(self, tiles: Expr) -> None:
        with ir.when(self._follows):
            ir.wait_for(self.chains.progress[self.number - self.chains.count], tiles)

    def passed(self, tiles: Expr) -> None:
        """Publish this task's progress.

        The task has to `wait` for as many tiles first, so that it speaks for the whole chain.
        """
        ir.publish(self.chains.progress[self.number], tiles)
