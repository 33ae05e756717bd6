"""Dropout from a counter-based generator, so that any kernel can draw any pair's number again.

A row's seed, sequence, head and query hash to two 32-bit keys, which then scramble the key's index.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels import ir
from tvm_attn.kernels.ir import Expr, assign, like
from tvm_attn.kernels.tiles import Rows

_STRIDES = (0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x2545F4914F6CDD1D)  # of b, h and i
_WIDE, _NARROW = (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35), (0x7FEB352D, 0x846CA68B)


def _stir(x: Expr, factor: int) -> Expr:
    x = ir.opaque("product", x * like(x, factor))
    return ir.opaque("stirred", x ^ (x >> (x.ty.dtype.bits // 2 - 1)))


class Dropout:
    """For one strip."""

    def __init__(self, rows: Rows, s: Expr) -> None:
        args, strip = rows.call.args, rows.strip
        self.gain = ir.let("gain", args.keep_gain.astype(rows.call.real))
        self.threshold = ir.let("threshold", args.drop_threshold.astype("int32"))
        self.first, self.second = (ir.allocate("row_key", (strip,), "uint32") for _ in range(2))
        with ir.loop("row", strip) as i:
            key = ir.unsigned(args.seed)
            place = rows.sequence.batch, rows.head[s, i], rows.query[s, i]
            for index, stride in zip(place, _STRIDES, strict=True):
                key = ir.opaque("key", key + ir.unsigned(index) * like(key, stride))
            key = _stir(_stir(key ^ (key >> 32), _WIDE[0]), _WIDE[1])
            assign(self.first[i], key.astype("uint32"))
            assign(self.second[i], (key >> 32).astype("uint32"))

    def at_key(self, j: Expr) -> Callable[[Expr], Expr]:
        """Gives each row's factor: 0, or one over the chance to be kept."""
        column = _stir(ir.unsigned(j).astype("uint32"), _NARROW[1])

        def factor(i: Expr) -> Expr:
            mixed = ir.opaque("mixed", _stir(column ^ self.first[i], _NARROW[0]) + self.second[i])
            number = tirx.reinterpret("int32", ir.opaque("n", mixed * like(mixed, _NARROW[1])))
            return tirx.Select(number >= self.threshold, self.gain, like(self.gain, 0))

        return factor
