"""Keeps a NaN or infinite value away from the rows that it is hidden from, on tensor cores.

p.v multiplies a hidden value by a weight of 0, and that gives NaN if the value is not finite. A
block notices so in its results, and walks its keys again with care. It then replaces such values by
0, and adds them to the rows that see them. All other rows get the bits that finite values give.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.nonfinite import is_hidden
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment
from tvm_attn.schedules.cuda.kernels.tiles import Tile
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    from_lane,
    in_any_lane,
    in_any_of_team,
    pipelined,
    ptx,
    registers,
    result_of,
    u32,
    unrolled,
    wide,
)

_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN = 0x8000
_FLOAT32_INFINITY = 0x7F800000


def is_spoiled(weighted: Fragment) -> Expr:
    """Whether a value that is not finite has got into this thread's sums.

    It reaches its column in every row, so one row tells.
    """
    total = ir.variable("total", "float32")
    assign(total, 0)
    with unrolled(weighted.columns) as c:
        assign(total, total + weighted[0, c])
    return let("is_spoiled", ir.is_nonfinite(let("total", total)))


def set_aside(logits: Fragment, weighted: Fragment, v: Tile, stage: Expr, threads: int) -> None:
    """Moves the values that are not finite out of a tile, into the sums of the rows that see them.

    The block's first `threads` threads call this together.
    """
    found = ir.variable("found", "int32")
    assign(found, 0)
    with _each_word(v, stage, threads) as (_, word):
        assign(found, found | (_finite_part(word, v.dtype) != word).astype("int32"))
    with ir.when(in_any_of_team(found != 0, threads)):
        _add_where_seen(logits, weighted, v, stage)
        in_any_of_team(True, threads)
        with _each_word(v, stage, threads) as (address, word):
            ptx("st.shared.b32", address, _finite_part(word, v.dtype))


def _add_where_seen(logits: Fragment, weighted: Fragment, v: Tile, stage: Expr) -> None:
    """Adds each such value itself, since no weight would make it finite."""
    shown = registers("shown", "int64", logits.rows)
    with unrolled(logits.rows) as r:
        assign(shown[r], 0)
        with unrolled(logits.columns) as c:
            assign(shown[r], shown[r] | wide(tirx.Not(is_hidden(logits[r, c]))) << wide(c))
    with pipelined(ir.index(v.rows), 1) as counter:
        key = let("key", counter.astype("int32"))
        # This inverts `column_of`.
        column, lane = (key >> 3) * 2 + (key & 1), (LANE & -QUAD) + (key >> 1 & 3)
        sees = [
            from_lane((shown[r] >> wide(column) & 1).astype("int32"), lane) != 0
            for r in range(logits.rows)
        ]
        with ir.when(in_any_lane(tirx.any(*sees))), unrolled(v.width // 8) as n:
            word = _read(v.address(stage, key, n) + u32((LANE & 3) * 4))
            for odd, half in enumerate(_halves(word)):
                value = _widened(half, v.dtype)
                for r, is_seen in enumerate(sees):
                    total = weighted[r, 2 * n + odd]
                    adds = tirx.all(is_seen, _is_nonfinite(half, v.dtype))
                    assign(total, tirx.Select(adds, total + value, total))


@contextmanager
def _each_word(tile: Tile, stage: Expr, threads: int) -> Iterator[tuple[Expr, Expr]]:
    """Gives the address and the value of each of a thread's words in a stage."""
    with pipelined(ir.index(-(-tile.bytes // (4 * threads))), 1) as n:
        offset = let("offset", (n.astype("int32") * threads + THREAD) * 4)
        with ir.when(offset < tile.bytes):
            address = let("address", tile.address(stage, 0, 0) + u32(offset))
            yield address, _read(address)


def _read(address: Expr) -> Expr:
    return result_of("ld.shared.b32", "uint32", address)


def _halves(word: Expr) -> tuple[Expr, Expr]:
    return word & u32(0xFFFF), word >> u32(16)


def _is_nonfinite(half: Expr, dtype: str) -> Expr:
    exponent = u32(_EXPONENTS[dtype])
    return (half & exponent).equal(exponent)


def _finite_part(word: Expr, dtype: str) -> Expr:
    low, high = (tirx.Select(_is_nonfinite(x, dtype), u32(0), x) for x in _halves(word))
    return let("finite", low | high << u32(16))


def _widened(half: Expr, dtype: str) -> Expr:
    """Returns the float32 of a NaN or an infinity."""
    fraction = half & u32(_SIGN - 1 - _EXPONENTS[dtype])
    bits = let("bits", (half & u32(_SIGN)) << u32(16) | u32(_FLOAT32_INFINITY) | fraction)
    return let("value", tirx.reinterpret("float32", bits))
