"""What a step of the few-row loop works on: a strip of rows, and a tile of one KV head."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tvm import tirx

from tvm_attn.kernels.common.key_table import KeyTable
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.decode.plan import FewRowTiling, PlannedTask
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import Float8
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let

_COPIED_RUN = 32  # So many columns are converted at a time.
_COPIED_KEYS = 16  # No step rounds its keys up to more than this, and it divides every tile.


class Strips:
    """This cuts each KV head's rows into strips of nearly equal heights.

    So no product has an idle row. `head` and `query` are indexed by strip and by row within it.
    """

    def __init__(self, task: PlannedTask, tiling: FewRowTiling) -> None:
        self.task = task
        self.tiling = tiling
        self.shape = (tiling.strips, tiling.strip)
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
    """A stream is the rows of K or V in a tile of one KV head. Row j is at `data[start(j)]`."""

    data: Buffer
    offsets: Buffer
    half: Expr
    shift: Expr

    def start(self, j: Expr) -> Expr:
        return self.offsets[self.half + j] + self.shift

    def row(self, j: Expr, column: Expr = 0) -> Buffer:
        """Returns row j from a stored column on.

        With a pointer of its own, LLVM does not spend a register on each constant index into it.
        """
        first = self.data[self.offsets[self.half + j] + let("column", self.shift + column)]
        return ir.memory_at(ir.address_of(first), str(self.data.dtype))

    def skip(self, rows: Expr) -> Stream:
        return replace(self, half=self.half + rows)


@dataclass(frozen=True)
class Visit:
    """A visit takes the tile from key `origin` on, for the KV heads from `first_head` on."""

    origin: Expr
    first_head: Expr
    half: Expr  # Its entries in the key table start here.


class Walk:
    """A task makes so many visits as the walk has `tiles`, each for `heads` KV heads.

    It follows memory. Where a page or a token holds the KV heads close together, a tile is visited
    for all of them at once. Otherwise each head has all its tiles visited before the next head.
    """

    def __init__(self, task: PlannedTask, table: KeyTable) -> None:
        self.task = task
        self.table = table
        strides = task.context.k.strides
        are_close = strides[1] <= table.key_tile * strides[2]
        self.heads = let("heads", tirx.Select(are_close, task.kv_heads, ir.index(1)))
        keys = tirx.max(table.stop - task.keys.start, ir.index(0))
        self._of_a_head = ir.opaque("of_a_head", ir.ceil_div(keys, table.key_tile))
        rounds = tirx.Select(are_close, ir.index(1), task.kv_heads)
        self.tiles = ir.opaque("tiles", self._of_a_head * rounds)

    def visit(self, t: Expr) -> Visit:
        """Past the last tile, the last one stands in."""
        head, tile = ir.divide(tirx.min(t, self.tiles - 1), self._of_a_head)
        origin = let("origin", self.task.keys.start + tile * self.table.key_tile)
        return Visit(origin, head, self.table.half(t))

    def goes_by_token(self, tensor: KVTensor) -> Expr:
        """Whether a tile is prefetched token by token, which is then the order of memory."""
        return tirx.all(self.heads > 1, tensor.is_token_major)

    def prepare_prefetches(self, visit: Visit) -> None:
        for tensor in self.task.context.k, self.task.context.v:
            with ir.when(self.goes_by_token(tensor)):
                self.table.list_by_token(tensor, visit.half, self.heads)


class HeadTile:
    """This is the tile of a visit's KV head `h`, with `count` keys from `origin` on.

    `next_k` and `next_v` are as many rows that the task reads soon, in the order of memory.
    """

    def __init__(self, walk: Walk, here: Visit, after: Visit, h: Expr) -> None:
        task = walk.task
        context = walk.task.context
        table = walk.table
        self.table = table
        self.origin = here.origin
        self.count = let("tile_keys", tirx.min(table.stop - here.origin, ir.index(table.key_tile)))
        kv_head = let("kv_head", task.kv_head + here.first_head + h)
        is_last = (h + 1).equal(walk.heads)
        next_head = tirx.Select(is_last, task.kv_head + after.first_head, kv_head + 1)
        self.next_head = let("next_head", next_head)
        self.next_half = let("next_half", tirx.Select(is_last, after.half, here.half))
        self.k = self._readable(context.k, self._stream(context.k, kv_head, here.half))
        self.v = self._readable(context.v, self._stream(context.v, kv_head, here.half))
        self.next_k = self._upcoming(context.k, walk, h)
        self.next_v = self._upcoming(context.v, walk, h)
        self.k_scales = table.load_scales(context.k, kv_head, here.half)
        self.v_scales = table.load_scales(context.v, kv_head, here.half)

    def _stream(self, tensor: KVTensor, kv_head: Expr, half: Expr) -> Stream:
        shift = let("shift", kv_head * tensor.strides[1])
        return Stream(tensor.data, self.table.offsets[tensor], let("half", half), shift)

    def _readable(self, tensor: KVTensor, stream: Stream) -> Stream:
        """Returns the rows as the element `in_a_tile`."""
        element = tensor.element
        if not isinstance(element, Float8):
            return stream
        width = tensor.width
        run = math.gcd(width, _COPIED_RUN)
        copy = ir.allocate("halves", (self.table.room * width,), element.in_a_tile.storage)
        with ir.loop("key", ir.round_up(self.count, _COPIED_KEYS)) as j:
            row = stream.row(j)
            with ir.loop("run", width // run) as n:
                halves = element.as_half(row[ir.span(n * run, run)])
                assign(copy[ir.span(j * width + n * run, run)], halves)
        return Stream(copy, stream.offsets, self.table.point_at_copy(tensor), ir.index(0))

    def _upcoming(self, tensor: KVTensor, walk: Walk, h: Expr) -> Stream:
        """Returns the rows to prefetch.

        Those are the next head's or, in a token-major cache, this head's share of the next tile.
        """
        half = ir.variable("upcoming_half")
        kv_head = ir.variable("upcoming_head")
        assign(half, self.next_half)
        assign(kv_head, self.next_head)
        with ir.when(walk.goes_by_token(tensor)):
            assign(half, self.table.by_token + h * self.table.key_tile)
            assign(kv_head, walk.task.kv_head)
        return self._stream(tensor, kv_head, half)
