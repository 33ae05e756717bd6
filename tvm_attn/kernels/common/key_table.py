"""A table of where each key of a tile lies, so that no loop has to know how a cache is laid out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.cache import is_bad_scale
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.common.tasks import Task
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand

_HEADS_IN_A_VECTOR = 4
_SCALES_IN_A_LINE = 16


class _Run(NamedTuple):
    """A run is so many `keys` in consecutive slots of a page, from the tile's key `first` on."""

    first: Expr
    keys: Expr
    page: Expr
    slot: Expr


class KeyTable:
    """The table holds the offsets, for KV head 0, of the tile in use and of the next one.

    So the next tile can be prefetched. K and V each have three parts of `room` entries: two halves
    that those tiles alternate between, and one for `point_at_copy`. After them `list_by_token` has
    room for `heads` KV heads. A tile has `spare` entries after its own. Keys from `stop` on stand
    for the last key.

    Scales are read in whole vectors, so for them the table lists a tile's runs.
    """

    def __init__(self, task: Task, key_tile: int, spare: int, stop: Expr, heads: int = 0) -> None:
        self.task = task
        self.key_tile = key_tile
        self.stop = stop
        self.room = key_tile + spare
        tensors = task.context.k, task.context.v
        self.by_token = 3 * self.room
        entries = self.by_token + heads * key_tile + spare + _HEADS_IN_A_VECTOR
        self.offsets: dict[Operand, Buffer] = {
            x: ir.allocate("offsets", (entries,), "int64") for x in tensors
        }
        self._runs = None
        if any(x.scales for x in tensors):
            self._runs = ir.allocate("runs", (2 * self.room, len(_Run._fields)), "int64")
            self._run_counts = ir.allocate("run_counts", (self.room + 1,), "int64")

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
        """Returns the scales of a tile by key and group, if it has any. A bad one refuses the call.

        They include the element's `unit`.
        """
        if tensor.scales is None:
            return None
        context = self.task.context
        groups = tensor.element.groups
        count = self.room * groups
        scales = ir.allocate("scales", (count,), context.real)
        with ir.row(count) as n:
            assign(scales[n], 1)
        with ir.when(tensor.scales.given), self._each_run(half) as run:
            _load_run(scales, tensor.scales, groups, kv_head, run)
        bad = ir.variable("bad", "int32")
        assign(bad, 0)
        with ir.loop("scale", count) as n:
            assign(bad, bad | is_bad_scale(scales[n]).astype("int32"))
        context.status.refuse(bad != 0)
        if tensor.element.unit != 1:
            with ir.row(count) as n:
                assign(scales[n], scales[n] * like(scales[n], tensor.element.unit))
        return scales

    def touch_scales(
        self, tensor: KVTensor, kv_head: Expr, half: Expr, touch: Callable[[Expr], None]
    ) -> None:
        """Call `touch` with an element of each cache line that holds a tile's dense scales."""
        if tensor.scales is None:
            return
        scales = tensor.scales
        keys = _SCALES_IN_A_LINE // tensor.element.groups
        for _, data in scales.cases():
            with ir.when(scales.strides[2] != 0), self._each_run(half) as run:
                with ir.loop("line", ir.ceil_div(run.keys, keys) + 1) as n:
                    slot = run.slot + tirx.min(n * keys, run.keys - 1)
                    touch(data[scales.offset(run.page, kv_head, slot)])

    @contextmanager
    def _each_run(self, half: Expr) -> Iterator[_Run]:
        assert self._runs is not None
        with ir.loop("run", ir.opaque("runs", self._run_counts[half])) as n:
            fields = enumerate(_Run._fields)
            yield _Run(*(ir.opaque(name, self._runs[half + n, m]) for m, name in fields))

    def _locate(self, half: Expr, first: Expr) -> None:
        """Fill in a tile by runs of keys that lie in consecutive slots."""
        task = self.task
        done = ir.variable("located")
        assign(done, 0)
        if self._runs is not None:
            assign(self._run_counts[half], 0)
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
            if self._runs is not None:
                with ir.when(tirx.all(remaining > 0, at < self.key_tile)):
                    keys = tirx.min(run, self.key_tile - at)
                    count = self._run_counts[half]
                    for m, value in enumerate(_Run(at, keys, place.page, place.slot)):
                        assign(self._runs[half + count, m], value)
                    assign(count, count + 1)
            assign(done, at + run)


def _load_run(scales: Buffer, source: Operand, groups: int, kv_head: Expr, run: _Run) -> None:
    start = let("start", source.offset(run.page, kv_head, run.slot))
    stride = source.strides[2]
    first = run.first * groups
    for element, data in source.cases():
        with ir.when(stride.equal(groups)), ir.row(run.keys * groups) as n:
            assign(scales[first + n], element.widen(data[start + n]).astype(scales.dtype))
        # LLVM makes a version of this loop for a stride of 0 only if it is told of that case.
        for is_taken, step in (
            (stride.equal(0), 0),
            (tirx.all(stride != 0, stride != groups), stride),
        ):
            with ir.when(is_taken), ir.loop("key", run.keys) as j, ir.row(groups) as g:
                stored = data[start + j * step + g]
                assign(scales[first + j * groups + g], element.widen(stored).astype(scales.dtype))
