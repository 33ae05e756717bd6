"""What a step of the few-row loop works on: a strip of rows, and a tile of one KV head."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import tirx

from tvm_attn.kernels.common.key_table import KeyTable
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.decode.plan import FewRowTiling, PlannedTask
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let


class Strips:
    """A task's rows. Each KV head's are cut into strips of nearly equal heights, so that no
    product has an idle row. `head` and `query` are indexed by strip and by row within it."""

    def __init__(self, task: PlannedTask, tiling: FewRowTiling) -> None:
        self.task, self.tiling, self.shape = task, tiling, (tiling.strips, tiling.strip)
        self.of_a_head = ir.opaque("strips", ir.ceil_div(task.rows, tiling.strip))
        self.count = let("all_strips", self.of_a_head * task.kv_heads)
        self.head = ir.allocate("head", self.shape, "int64")
        self.query = ir.allocate("query", self.shape, "int64")
        self.height = ir.allocate("height", (tiling.strips,), "int64")
        self.first_row = ir.allocate("first_row", (tiling.strips,), "int64")
        least, taller = ir.divide(task.rows, self.of_a_head)
        with ir.loop("kv_head", task.kv_heads) as h, ir.loop("strip", self.of_a_head) as n:
            s = let("s", h * self.of_a_head + n)
            assign(self.height[s], least + (n < taller).astype("int64"))
            assign(self.first_row[s], n * least + tirx.min(n, taller))
            with ir.loop("row", self.height[s]) as i:
                row = task.first_row + self.first_row[s] + i
                head, query = task.context.head_and_query(task.kv_head + h, row)
                assign(self.head[s, i], head)
                assign(self.query[s, i], query)


@dataclass(frozen=True)
class Stream:
    """The rows of K or V in one tile of one KV head. Row j starts at `data[start(j)]`."""

    data: Buffer
    offsets: Buffer
    half: Expr
    shift: Expr

    def start(self, j: Expr) -> Expr:
        return self.offsets[self.half + j] + self.shift

    def skip(self, rows: int) -> Stream:
        return replace(self, half=self.half + rows)


class HeadTile:
    """The `count` keys from `origin` on, of the task's KV head `h`, in the walk's tile `t`.
    `next_k` and `next_v` are as many rows that the task reads soon, in the order of memory."""

    def __init__(self, task: PlannedTask, table: KeyTable, t: Expr, origin: Expr, h: Expr) -> None:
        context, self.task, self.table, self.origin = task.context, task, table, origin
        self.count = let("tile_keys", tirx.min(table.stop - origin, ir.index(table.key_tile)))
        self.kv_head = let("kv_head", task.kv_head + h)
        self.half = table.half(t)
        self.k = self._stream(context.k)
        self.v = self._stream(context.v)
        self.next_k = self._upcoming(context.k, t, h)
        self.next_v = self._upcoming(context.v, t, h)
        self.k_scales = table.load_scales(context.k, self.kv_head, self.half)
        self.v_scales = table.load_scales(context.v, self.kv_head, self.half)

    def _stream(self, tensor: KVTensor) -> Stream:
        shift = let("shift", self.kv_head * tensor.strides[1])
        return Stream(tensor.data, self.table.offsets[tensor], self.half, shift)

    def _upcoming(self, tensor: KVTensor, t: Expr, h: Expr) -> Stream:
        """The next head's rows or, in a token-major cache, this head's share of the next tile."""
        task, table = self.task, self.table
        half, kv_head = ir.variable("next_half"), ir.variable("next_kv_head")
        is_last = (h + 1).equal(task.kv_heads)
        assign(half, table.half(t + is_last.astype("int64")))
        assign(kv_head, tirx.Select(is_last, task.kv_head, self.kv_head + 1))
        with ir.when(tirx.all(task.kv_heads > 1, tensor.is_token_major)):
            assign(half, table.list_by_token(tensor, table.half(t + 1), task.kv_heads, h))
            assign(kv_head, task.kv_head)
        shift = let("shift", kv_head * tensor.strides[1])
        return Stream(tensor.data, table.offsets[tensor], let("half", half), shift)
