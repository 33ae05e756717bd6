"""Where a task's sequence lies in memory: in a strided batch, or packed among others."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels import ir
from tvm_attn.kernels.ir import Arguments, Expr
from tvm_attn.spec import STATUS_BAD_OFFSETS

_CACHE_LINE_BITS = 512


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


class Operand:
    """A tensor of dense rows, addressed by sequence, head and token."""

    def __init__(self, args: Arguments, name: str, dtype: str, width: int) -> None:
        self.width = width
        self.data = ir.memory(getattr(args, name), dtype)
        self.strides = [getattr(args, f"{name}_{axis}", 1) for axis in ("batch", "head", "token")]

    def offset(self, batch: Expr, head: Expr, token: Expr) -> Expr:
        return batch * self.strides[0] + head * self.strides[1] + token * self.strides[2]

    def prefetch(self, offset: Expr) -> None:
        start = ir.let("start", offset)
        for column in range(0, self.width, _CACHE_LINE_BITS // self.data.ty.dtype.dtype.bits):
            ir.prefetch(self.data[start + column])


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


class _Offsets:
    """An array of int32 or int64. The width is an argument, so that one kernel takes both."""

    def __init__(self, pointer: Expr, width: Expr) -> None:
        self.is_wide = width.equal(8)
        self.narrow, self.wide = ir.memory(pointer, "int32"), ir.memory(pointer, "int64")

    def __getitem__(self, b: Expr) -> Expr:
        return tirx.if_then_else(self.is_wide, self.wide[b], self.narrow[b].astype("int64"))


class Packed:
    """Sequences end to end. Bad offsets set the status word and leave no task to run.

    Sequence b owns the task slots from `first row // task_rows + b` on. That is always enough for
    it, and lets a task find its sequence by bisection, with no table to build.
    """

    def __init__(self, args: Arguments, group: Expr) -> None:
        self.args, self.group = args, group
        self.rows = ir.let("rows", args.queries * group)
        self.all_rows = self.rows * args.kv_heads
        self.q_offsets = _Offsets(args.q_offsets, args.q_offset_bytes)
        self.k_offsets = _Offsets(args.k_offsets, args.k_offset_bytes)
        self.status = ir.memory(args.status, "int64")[ir.index(0)]
        for offsets, tokens in ((self.q_offsets, args.queries), (self.k_offsets, args.keys)):
            self._refuse(tirx.any(offsets[ir.index(0)] != 0, offsets[args.batch] != tokens))
            with ir.loop("checked", args.batch) as b:
                self._refuse(offsets[b + 1] < offsets[b])

    def _refuse(self, condition: Expr) -> None:
        with ir.when(condition):
            ir.assign(self.status, STATUS_BAD_OFFSETS)

    def _slots(self, task_rows: Expr) -> Expr:
        return ir.quotient(self.rows, task_rows) + self.args.batch

    def count_tasks(self, task_rows: Expr) -> Expr:
        tasks = self._slots(task_rows) * self.args.kv_heads
        return tirx.Select(self.status.equal(0), tasks, ir.index(0))

    def locate(self, task: Expr, task_rows: Expr) -> Sequence:
        def first_slot(b: Expr) -> Expr:
            return ir.quotient(self.q_offsets[b] * self.group, task_rows) + b

        slots = ir.let("slots", self._slots(task_rows))
        slot = ir.let("slot", ir.remainder(task, slots))
        low, high = ir.variable("low"), ir.variable("high")
        ir.assign(low, 0)
        ir.assign(high, self.args.batch)
        with ir.repeat_while(low + 1 < high):
            middle = ir.let("middle", ir.quotient(low + high, 2))
            reached = ir.let("reached", first_slot(middle) <= slot)
            ir.assign(low, tirx.Select(reached, middle, low))
            ir.assign(high, tirx.Select(reached, high, middle))
        b = ir.let("batch", low)
        return Sequence(
            batch=b,
            kv_head=ir.let("kv_head", ir.quotient(task, slots)),
            block=ir.let("block", slot - first_slot(b)),
            queries=ir.let("queries", self.q_offsets[b + 1] - self.q_offsets[b]),
            keys=ir.let("keys", self.k_offsets[b + 1] - self.k_offsets[b]),
            first_query=ir.let("first_query", self.q_offsets[b]),
            first_key=ir.let("first_key", self.k_offsets[b]),
        )


SOURCES: dict[str, type[Strided | Packed]] = {"attention": Strided, "varlen_attention": Packed}
