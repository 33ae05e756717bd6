"""Where a task's sequence lies in memory: in a strided batch, or packed among others."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import INDICES


@dataclass(frozen=True)
class Sequence:
    """One KV head of one sequence, and which of its blocks of query rows a task takes."""

    batch: Expr
    kv_head: Expr
    block: Expr
    queries: Expr
    keys: Expr
    first_query: Expr
    first_key: Expr


class Strided:
    """A batch of sequences of one length."""

    def __init__(self, args: Arguments, group: Expr) -> None:
        self.args = args
        self.rows = ir.let("rows", args.queries * group)
        self.all_rows = self.rows * args.batch * args.kv_heads

    def count_tasks(self, task_rows: Expr) -> Expr:
        return self.args.batch * self.args.kv_heads * ir.ceil_div(self.rows, task_rows)

    def locate(self, task: Expr, task_rows: Expr) -> Sequence:
        args = self.args
        blocks = ir.let("blocks", ir.ceil_div(self.rows, task_rows))
        head = ir.let("batch_head", ir.quotient(task, blocks))
        return Sequence(
            batch=ir.let("batch", ir.quotient(head, args.kv_heads)),
            kv_head=ir.let("kv_head", ir.remainder(head, args.kv_heads)),
            block=ir.let("block", ir.remainder(task, blocks)),
            queries=args.queries,
            keys=args.keys,
            first_query=ir.index(0),
            first_key=ir.index(0),
        )


def checked_offsets(args: Arguments, name: str, tokens: Expr, status: Status) -> Operand:
    """Where packed sequences start. The call is refused unless they rise from 0 to `tokens`."""
    offsets = Operand(args, name, INDICES)
    with ir.when(offsets.given):
        status.refuse(tirx.any(offsets.read(0) != 0, offsets.read(args.batch) != tokens))
        with ir.each("checked", args.batch) as b:
            status.refuse(offsets.read(b + 1) < offsets.read(b))
    return offsets


class Packed:
    """Sequences end to end. Bad offsets set the status word and leave no task to run.

    Sequence b owns the task slots from `first row // task_rows + b` on. That is always enough for
    it, and lets a task find its sequence by bisection, with no table to build.
    """

    def __init__(self, args: Arguments, group: Expr) -> None:
        self.args, self.group = args, group
        self.rows = ir.let("rows", args.queries * group)
        self.all_rows = self.rows * args.kv_heads
        self.status = Status(args)
        self.q_offsets = checked_offsets(args, "q_offsets", args.queries, self.status)
        self.k_offsets = checked_offsets(args, "k_offsets", args.keys, self.status)

    def _slots(self, task_rows: Expr) -> Expr:
        return ir.quotient(self.rows, task_rows) + self.args.batch

    def count_tasks(self, task_rows: Expr) -> Expr:
        return self.status.if_clear(self._slots(task_rows) * self.args.kv_heads)

    def locate(self, task: Expr, task_rows: Expr) -> Sequence:
        def first_slot(b: Expr) -> Expr:
            return ir.quotient(self.q_offsets.read(b) * self.group, task_rows) + b

        slots = ir.let("slots", self._slots(task_rows))
        slot = ir.let("slot", ir.remainder(task, slots))
        b = ir.last_reached(self.args.batch, lambda b: first_slot(b) <= slot)
        return Sequence(
            batch=b,
            kv_head=ir.let("kv_head", ir.quotient(task, slots)),
            block=ir.let("block", slot - first_slot(b)),
            queries=ir.let("queries", self.q_offsets.read(b + 1) - self.q_offsets.read(b)),
            keys=ir.let("keys", self.k_offsets.read(b + 1) - self.k_offsets.read(b)),
            first_query=ir.let("first_query", self.q_offsets.read(b)),
            first_key=ir.let("first_key", self.k_offsets.read(b)),
        )
