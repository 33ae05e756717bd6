"""A split task's working set: its rows, and the places of two tiles of keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.cache import is_bad_scale
from tvm_attn.kernels.common.splits import SplitCall
from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand


class TaskRows:
    """Queries and their softmax state. The last row repeats to fill the last strip."""

    def __init__(self, call: SplitCall, b: Expr, kv_head: Expr, first: Expr, count: Expr) -> None:
        self.call, self.batch, most = call, b, call.tiling.task_rows
        self.strips = let("strips", ir.ceil_div(count, call.tiling.strip))
        self.head, self.query = (ir.allocate(x, (most,), "int64") for x in ("head", "query"))
        self.maximum, self.total = (ir.allocate(x, (most,), call.real) for x in ("peak", "total"))
        self.q = ir.allocate("q_rows", (most, call.q.width), call.real)
        self.weighted = ir.allocate("weighted", (most, call.tiling.value.padded), call.real)
        with ir.loop("row", self.strips * call.tiling.strip) as i:
            head, query = call.head_and_query(kv_head, first + tirx.min(i, count - 1))
            assign(self.head[i], head)
            assign(self.query[i], query)
            start = call.q.offset(b, head, query)
            call.q.each_in_row(start, call.q.width, lambda d, value: assign(self.q[i, d], value))
            self.state(i).clear()
            with ir.row(call.tiling.value.padded) as d:
                assign(self.weighted[i, d], 0)

    def state(self, i: Expr) -> softmax.RowState:
        return softmax.RowState(self.maximum[i], self.total[i])


class Stream:
    """One tile of K or V."""

    def __init__(self, operand: Operand, places: Buffer, at: Expr) -> None:
        self.operand, self._places, self._at = operand, places, at

    def start(self, j: Expr) -> Expr:
        return self._places[self._at + j]

    def read(self, j: Expr, column: Expr) -> Expr:
        return self.operand.data[self.start(j) + column]


class Prefetcher:
    """Fetches a tile row by row, in step with a product that uses each row `uses` times."""

    def __init__(self, stream: Stream, uses: Expr) -> None:
        self.operand, self._stream, self._uses = stream.operand, stream, uses
        self._next, self._credit = ir.variable("next"), ir.variable("credit")
        assign(self._next, 0)
        assign(self._credit, 0)

    def advance(self, rows: int, cache: int) -> None:
        assign(self._credit, self._credit + rows)
        with ir.repeat_while(self._credit >= self._uses):
            start = let("start", self._stream.start(self._next))
            self.operand.prefetch(start, cache)
            # An unaligned row ends in one more cache line, which the next row need not share.
            ir.prefetch(self.operand.data[start + self.operand.width - 1], cache)
            assign(self._next, self._next + 1)
            assign(self._credit, self._credit - self._uses)


@dataclass(frozen=True)
class Tile:
    first: Expr
    count: Expr
    k: Stream
    v: Stream
    during_qk: Prefetcher  # of these values
    during_pv: Prefetcher  # of the next keys
    scales: list[Buffer]  # of int8 keys and values, laid out as the logits are


@dataclass(frozen=True)
class _Run:
    """Keys of a tile that lie in consecutive slots, or that all stand for the last key."""

    at: Expr
    count: Expr
    place: tuple[Expr, Expr, Expr]
    is_real: Expr

    def start_and_step(self, operand: Operand) -> tuple[Expr, Expr]:
        step = tirx.Select(self.is_real, operand.strides[2], ir.index(0))
        return let("start", operand.offset(*self.place)), let("step", step)


class KeyPlaces:
    """The offsets of the keys and values of two tiles. Keys from `stop` on stand for the last."""

    def __init__(self, call: SplitCall, b: Expr, kv_head: Expr, band: Band, stop: Expr) -> None:
        self.call, self.batch, self.kv_head, self.band, self.stop = call, b, kv_head, band, stop
        self.size, strip = call.tiling.key_tile, call.tiling.strip
        self.k, self.v = (ir.allocate(x, (2 * self.size,), "int64") for x in ("k_at", "v_at"))
        self.scales = [ir.allocate("scales", (self.size * strip,), call.real) for _ in call.scales]

    def locate(self, t: Expr, first: Expr) -> None:
        call, half = self.call, self._half(t)
        with self._runs(first) as run:
            for places, operand in ((self.k, call.k), (self.v, call.v)):
                start, step = run.start_and_step(operand)
                with ir.row(run.count) as n:
                    assign(places[half + run.at + n], start + n * step)
            for source in call.scales:
                start, step = run.start_and_step(source)
                for _, data in source.cases():
                    ir.prefetch(data[start])
                    ir.prefetch(data[start + (run.count - 1) * step])

    def offset(self, operand: Operand, t: Expr, j: Expr) -> Expr:
        """Of a key of tile t, or of the next tile."""
        places = self.k if operand is self.call.k else self.v
        return places[ir.remainder(t * self.size + j, 2 * self.size)]

    def tile(self, t: Expr, first: Expr, strips: Expr) -> Tile:
        call, here, ahead = self.call, self._half(t), self._half(t + 1)
        first = let("first_key", first)
        if call.scales:
            self._load_scales(first)
        return Tile(
            first,
            let("count", tirx.min(self.stop - first, ir.index(self.size))),
            Stream(call.k, self.k, here),
            Stream(call.v, self.v, here),
            Prefetcher(Stream(call.v, self.v, here), strips * call.tiling.head.passes),
            Prefetcher(Stream(call.k, self.k, ahead), strips * call.tiling.value.passes),
            self.scales,
        )

    def _load_scales(self, first: Expr) -> None:
        call, strip = self.call, self.call.tiling.strip
        with self._runs(first) as run:
            for scales, source in zip(self.scales, call.scales, strict=True):
                start, step = run.start_and_step(source)
                for element, data in source.cases():
                    with ir.loop("key", run.count) as n:
                        scale = let(
                            "scale", element.widen(data[start + n * step]).astype(call.real)
                        )
                        with ir.row(strip) as i:
                            assign(scales[(run.at + n) * strip + i], scale)
        bad = ir.variable("bad", "int32")
        assign(bad, 0)
        with ir.loop("scale", self.size * strip) as n:
            for scales in self.scales:
                assign(bad, bad | is_bad_scale(scales[n]).astype("int32"))
        call.status.refuse(bad != 0)

    @contextmanager
    def _runs(self, first: Expr) -> Iterator[_Run]:
        size, done = self.size, ir.variable("located")
        assign(done, 0)
        with ir.repeat_while(done < size):
            at = let("at", done)
            real = ir.opaque("real_keys", self.stop - first - at)
            key = let("key", tirx.min(first + at, self.stop - 1))
            page, slot, adjacent = self.call.keys.locate(self.batch, key, self.band)
            most = tirx.Select(real > 0, tirx.min(adjacent, real), ir.index(size))
            count = ir.opaque("run", tirx.min(most, size - at))
            yield _Run(at, count, (page, self.kv_head, slot), real > 0)
            assign(done, at + count)

    def _half(self, t: Expr) -> Expr:
        return let("half", ir.remainder(t, 2) * self.size)
