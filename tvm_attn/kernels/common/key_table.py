"""A table of where each key of a tile lies, so that no loop has to know how a cache is laid out."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.cache import is_bad_scale
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.common.tasks import Task
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand

_HEADS_IN_A_VECTOR = 4


class KeyTable:
    """The table holds the offsets, for KV head 0, of the tile in use and of the next one.

    So the next tile can be prefetched. Each operand has three parts of `room` entries: two halves
    that those tiles alternate between, and one for `point_at_copy`. After them `list_by_token` has
    room for `heads` KV heads. A tile has `spare` entries after its own. Keys from `stop` on stand
    for the last key.
    """

    def __init__(self, task: Task, key_tile: int, spare: int, stop: Expr, heads: int = 0) -> None:
        self.task = task
        self.key_tile = key_tile
        self.stop = stop
        self.room = key_tile + spare
        tensors = task.context.k, task.context.v
        operands = [*tensors, *(x.scales for x in tensors if x.scales)]
        self.by_token = 3 * self.room
        entries = self.by_token + heads * key_tile + spare + _HEADS_IN_A_VECTOR
        self.offsets = {x: ir.allocate("offsets", (entries,), "int64") for x in operands}

    def advance(self, number: Expr, origin: Expr, next_origin: Expr) -> None:
        """Move on to the walk's tile of this number. The origins are two tiles' first keys."""
        is_first = number.equal(0).astype("int64")
        with ir.loop("tile", is_first + 1) as n:
            ahead = let("ahead", n + 1 - is_first)
            first = let("first", tirx.Select(ahead > 0, next_origin, origin))
            self._locate(self.half(number + ahead), first)

    def half(self, number: Expr) -> Expr:
        """Returns where the entries of the walk's tile of this number start."""
        return let("half", (number & 1) * self.room)

    def offset(self, operand: Operand, kv_head: Expr, entry: Expr) -> Expr:
        return self.offsets[operand][entry] + kv_head * operand.strides[1]

    def point_at_copy(self, operand: Operand) -> Expr:
        """Fill in entries for a dense copy of a tile, and return where they start."""
        with ir.loop("key", self.room) as j:
            assign(self.offsets[operand][2 * self.room + j], j * operand.width)
        return ir.index(2 * self.room)

    def list_by_token(self, operand: Operand, half: Expr, heads: Expr) -> None:
        """List a tile's rows of so many heads token by token, from entry `by_token` on."""
        offsets = self.offsets[operand]
        vectors = let("vectors", ir.ceil_div(heads, _HEADS_IN_A_VECTOR))
        # The last vector may reach into the next token's entries, so it is written first.
        with ir.loop("vector", vectors) as n:
            first = let("first_head", (vectors - 1 - n) * _HEADS_IN_A_VECTOR)
            with ir.loop("key", self.key_tile) as j:
                start = let("start", self.offset(operand, first, half + j))
                entry = ir.opaque("entry", self.by_token + j * heads + first)
                with ir.row(_HEADS_IN_A_VECTOR) as h:
                    assign(offsets[entry + h], start + h * operand.strides[1])

    def load_scales(self, tensor: KVTensor, kv_head: Expr, half: Expr) -> Buffer | None:
        """Returns the scales of a tile's rows, if there are any. A bad one refuses the call."""
        if tensor.scales is None:
            return None
        context = self.task.context
        scales = ir.allocate("scales", (self.room,), context.real)
        for element, data in tensor.scales.cases():
            with ir.loop("key", self.room) as j:
                stored = data[self.offset(tensor.scales, kv_head, half + j)]
                assign(scales[j], element.widen(stored).astype(context.real))
        bad = ir.variable("bad", "int32")
        assign(bad, 0)
        with ir.loop("key", self.room) as j:
            assign(bad, bad | is_bad_scale(scales[j]).astype("int32"))
        context.status.refuse(bad != 0)
        return scales

    def _locate(self, half: Expr, first: Expr) -> None:
        """Fill in a tile by runs of keys that lie in consecutive slots."""
        task = self.task
        done = ir.variable("located")
        assign(done, 0)
        with ir.repeat_while(done < self.room):
            at = let("at", done)
            remaining = ir.opaque("remaining", self.stop - first - at)
            key = let("key", tirx.min(first + at, self.stop - 1))
            place = task.context.kv.locate(task.sequence, key)
            run = tirx.Select(remaining > 0, tirx.min(place.adjacent, remaining), self.room - at)
            run = ir.opaque("run", tirx.min(run, self.room - at))
            for operand, offsets in self.offsets.items():
                start = let("start", operand.offset(place.page, 0, place.slot))
                stride = let("stride", tirx.Select(remaining > 0, operand.strides[2], ir.index(0)))
                offset = ir.variable("offset")  # AVX2 cannot multiply vectors of 64 bits.
                assign(offset, start)
                with ir.loop("key", run) as n:
                    assign(offsets[half + at + n], offset)
                    assign(offset, offset + stride)
            assign(done, at + run)
