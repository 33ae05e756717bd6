"""The start of a decoding step in one launch: the rotation, every check and the cache's write.

Its blocks all run at once, and meet twice. Nothing of the caller's changes before the second time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.common.cache import Cache
from tvm_attn.kernels.rowwise.claims import Claims
from tvm_attn.kernels.rowwise.rows import Projection
from tvm_attn.kernels.rowwise.write_cache import Append, Heads
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.schedules.cuda import chain
from tvm_attn.schedules.cuda.threads import forget_thread, from_host, synchronize
from tvm_attn.spec import FLOAT_DTYPES, INDICES

THREADS = 256
_REAL = "float32"


def start_step(args: Arguments) -> None:
    status = Status(args)
    claims = Claims(args, status, args.batch)
    status.need_shared(tirx.Select(Cache(args, status).has_tables, claims.bytes, ir.index(0)))
    rotation = _Rotation(args)
    rows = args.batch * args.kv_heads
    wanted = tirx.max(rotation.tasks + 1, rows)
    # No block starts until all have room, and `args.threads` of them fill the GPU. They would wait
    # for any kernel on another stream, such as a receive that itself waits for this step's result.
    blocks = from_host("blocks", tirx.min(wanted, ir.ceil_div(args.threads, 2)))
    with ir.tasks(blocks) as block:

        @contextmanager
        def each(count: Expr) -> Iterator[Expr]:
            with ir.loop("pass", ir.ceil_div(count - block, blocks)) as n:
                forget_thread()
                yield let("number", block + n * blocks)

        append = Append(args, _REAL, checks_reads=True)
        cache = append.cache
        with ir.when(block.equal(blocks - 1)):
            _check_places(append, claims, rotation)
        with each(rotation.tasks) as task, ir.row(THREADS) as n:
            rotation.finish_pair(task * THREADS + n)
        _meet()
        with ir.when(tirx.any(cache.has_tables, append.has_scales)):
            with ir.when(chain.is_clear(args)):
                with ir.when(cache.has_tables), each(args.batch) as b, ir.when(cache.is_active(b)):
                    append.check_in_use(claims, b)
                with ir.when(append.has_scales), each(rows) as row:
                    append.check_new_values(*_head_of(args, row))
            _meet()
        with ir.when(chain.is_clear(args)), each(rows) as row:
            append.write(*_head_of(args, row))


def _meet() -> None:
    T.evaluate(T.cuda.grid_sync())


def _head_of(args: Arguments, row: Expr) -> tuple[Expr, Heads]:
    b, head = ir.divide(row, args.kv_heads)
    return b, Heads(head, ir.index(1))


def _check_places(append: Append, claims: Claims, rotation: _Rotation) -> None:
    """One block clears the status, checks the lengths and positions, and claims the new slots."""
    args = append.args
    status = append.status
    cache = append.cache
    status.clear()
    synchronize()
    room = tirx.Select(args.pages > 0, args.keys, ir.index(0))
    with ir.each("sequence", args.batch) as b, ir.when(cache.is_active(b)):
        status.refuse_outside(cache.lengths.read(b), 0, room - 1)
        with ir.loop("part", args.parts) as part:
            status.refuse_outside(rotation.position(b, part), 0, args.max_positions - 1)
    with ir.when(cache.has_tables):
        synchronize()
        with ir.when(chain.is_clear(args)):
            claims.stake(lambda n: append.target(append.tokens.locate(n)))


class _Rotation:
    """Does the work of the rotary kernel, with a thread for each pair of columns."""

    def __init__(self, args: Arguments) -> None:
        self.args = args
        self.projection = Projection(args, _REAL)
        self.out = Operand(args, "out", [_REAL])
        self.tables = [Operand(args, name, FLOAT_DTYPES) for name in ("cos", "sin")]
        self.positions = Operand(args, "positions", INDICES)
        self.active = Operand(args, "active", ["bool"])
        self.parts = tirx.max(args.parts, ir.index(1))
        self.span = from_host("span", ir.quotient(args.width, self.parts))
        self.pairs = self.span + 1 >> 1  # of one part, rotated or not
        self.count = args.batch * args.heads * self.parts * self.pairs
        self.tasks = let("tasks", ir.ceil_div(self.count, THREADS))

    def position(self, b: Expr, part: Expr) -> Expr:
        return let("position", self.positions.read_or(0, b, 0, part))

    def finish_pair(self, n: Expr) -> None:
        args = self.args
        rest, i = ir.divide(n, self.pairs)
        rest, part = rest >> self.parts - 1, rest & self.parts - 1
        b, h = ir.divide(rest, args.heads)
        with ir.when(n < self.count), ir.when(self.active.read_or(1, b) != 0):
            is_rotated = let("is_rotated", tirx.all(h < args.rotated_heads, i < args.pairs))
            is_apart = tirx.all(is_rotated, args.interleaved.equal(0))
            first = let("first", tirx.Select(is_apart, i, 2 * i))
            # In a part of odd width, the last column pairs with itself.
            second = tirx.Select(is_apart, i + args.pairs, tirx.min(first + 1, self.span - 1))
            columns = first, let("second", second)
            start = let("start", part * self.span)
            x, y = (self._projected(b, h, start + d) for d in columns)
            with ir.when(is_rotated):
                self._rotate(
                    b, part, [tirx.Select(args.full_width != 0, d, i) for d in columns], x, y
                )
            for d, value in zip(columns, (x, y), strict=True):
                assign(self.out.data[self.out.offset(b, h, 0, start + d)], value)

    def _projected(self, b: Expr, h: Expr, d: Expr) -> Expr:
        projection = self.projection
        value = ir.variable("value", _REAL)
        assign(value, projection.x.read(b, h, 0, d, dtype=_REAL))
        for operand, combine in ((projection.scale, tirx.Mul), (projection.bias, tirx.Add)):
            with ir.when(operand.given):
                assign(value, combine(value, operand.read(h, d, dtype=_REAL)))
        return value

    def _rotate(self, b: Expr, part: Expr, angles: list[Expr], x: Expr, y: Expr) -> None:
        args = self.args
        position = self.position(b, part)
        by_sequence = args.table_stride0, args.table_stride1
        # Another block refuses a bad position meanwhile.
        with ir.when(tirx.all(position >= 0, position < args.max_positions)):
            cos, sin = (
                [
                    let(
                        "angle",
                        table.read(position, b * stride + part * args.table_step + n, dtype=_REAL),
                    )
                    for n in angles
                ]
                for table, stride in zip(self.tables, by_sequence, strict=True)
            )
            old_x, old_y = let("x", x), let("y", y)
            assign(x, old_x * cos[0] - old_y * sin[0])
            assign(y, old_y * cos[1] + old_x * sin[1])
