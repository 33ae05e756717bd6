"""Dropout from a counter-based generator, so that any kernel can draw any pair's number again.

A row's seed, sequence, head and query hash to two 32-bit keys, which then scramble the key's index.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, like

# These are the multipliers of the sequence, the head and the query, and those of the two hashes.
_PLACE_FACTORS = (0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x2545F4914F6CDD1D)
_WIDE = (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)
_NARROW = (0x7FEB352D, 0x846CA68B)


def _stir(x: Expr, factor: int) -> Expr:
    x = ir.opaque("product", x * like(x, factor))
    return ir.opaque("stirred", x ^ (x >> (x.ty.dtype.bits // 2 - 1)))


class Draws:
    def __init__(self, args: ir.Arguments, real: str, is_cuda: bool) -> None:
        self.seed = args.seed
        if is_cuda:
            drawn = ir.memory(args.drawn_seed, "int64")[ir.index(0)]
            drawn = tirx.if_then_else(tirx.isnullptr(args.drawn_seed), ir.index(0), drawn)
            self.seed = ir.let("seed", args.seed + drawn)
        self.gain = ir.let("gain", args.keep_gain.astype(real))
        self.threshold = ir.let("threshold", args.drop_threshold.astype("int32"))

    def row_keys(self, *place: Expr) -> tuple[Expr, Expr]:
        """Returns the two keys of a row, given its sequence, its head and its query."""
        key = ir.unsigned(self.seed)
        for index, factor in zip(place, _PLACE_FACTORS, strict=True):
            key = ir.opaque("key", key + ir.unsigned(index) * like(key, factor))
        key = _stir(_stir(key ^ (key >> 32), _WIDE[0]), _WIDE[1])
        return key.astype("uint32"), (key >> 32).astype("uint32")

    @staticmethod
    def column(j: Expr) -> Expr:
        return _stir(ir.unsigned(j).astype("uint32"), _NARROW[1])

    def factor(self, column: Expr, first: Expr, second: Expr) -> Expr:
        """Returns 0 for a dropped pair, and otherwise one over the chance to be kept."""
        mixed = ir.opaque("mixed", _stir(column ^ first, _NARROW[0]) + second)
        number = tirx.reinterpret("int32", ir.opaque("n", mixed * like(mixed, _NARROW[1])))
        return tirx.Select(number >= self.threshold, self.gain, like(self.gain, 0))

    def for_rows(
        self, b: Expr, count: int, place: Callable[[Expr], tuple[Expr, Expr]]
    ) -> Callable[[Expr], Callable[[Expr], Expr]]:
        """`place` gives each row's head and query. The result takes a key, then a row, and gives
        that pair's factor."""
        halves = [ir.allocate("row_key", (count,), "uint32") for _ in range(2)]
        with ir.each("row", count) as i:
            for half, key in zip(halves, self.row_keys(b, *place(i)), strict=True):
                assign(half[i], key)

        def at_key(j: Expr) -> Callable[[Expr], Expr]:
            column = self.column(j)
            return lambda i: self.factor(column, *(half[i] for half in halves))

        return at_key
