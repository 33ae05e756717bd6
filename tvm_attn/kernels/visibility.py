"""Which keys a query sees: by position (length, causal, window), and by a mask tensor."""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels import ir
from tvm_attn.kernels.elements import ELEMENTS
from tvm_attn.kernels.ir import Arguments, Expr
from tvm_attn.kernels.sources import Sequence


class Band:
    """Query i sees the keys in `[start(i), stop(i))`. Neither end falls as i grows."""

    def __init__(self, args: Arguments, sequence: Sequence) -> None:
        shift = args.bottom_right * (sequence.keys - sequence.queries)
        self.keys = sequence.keys
        self.before = ir.let("before", shift - args.left)
        self.after = ir.let("after", shift + args.right + 1)

    def start(self, i: Expr) -> Expr:
        return tirx.max(i + self.before, ir.index(0))

    def stop(self, i: Expr) -> Expr:
        return ir.clamp(i + self.after, 0, self.keys)

    def sees(self, i: Expr, j: Expr) -> Expr:
        """For a key `j` that exists."""
        return tirx.all(i > j - self.after, i <= j - self.before)


class Mask:
    """A tensor over (b, h, i, j) whose entries add a bias to the score. -inf hides a key."""

    def __init__(self, args: Arguments, storage: str, real: str) -> None:
        self.args, self.real = args, real
        self.data = ir.memory(args.mask, storage)
        self.same_for_all_rows = tirx.all(args.mask_head.equal(0), args.mask_query.equal(0))

    def entry(self, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        args = self.args
        row = b * args.mask_batch + h * args.mask_head + i * args.mask_query
        return self.data[row + j * args.mask_key]

    def bias(self, entry: Expr) -> Expr:
        raise NotImplementedError

    def shows(self, entry: Expr) -> Expr:
        return tirx.Not(self.bias(entry).equal(tirx.const(-math.inf, self.real)))

    def alters(self, entry: Expr) -> Expr:
        return tirx.Not(self.bias(entry).equal(tirx.const(0, self.real)))

    @staticmethod
    def apply(score: Expr, bias: Expr) -> Expr:
        """A hidden score is replaced, not added to, so that its NaN goes no further."""
        return tirx.Select(bias.equal(ir.like(bias, -math.inf)), bias, score + bias)


class BoolMask(Mask):
    def __init__(self, args: Arguments, real: str) -> None:
        super().__init__(args, "uint8", real)

    def bias(self, entry: Expr) -> Expr:
        zero = tirx.const(0, self.real)
        return tirx.Select(self.shows(entry), zero, ir.like(zero, -math.inf))

    def shows(self, entry: Expr) -> Expr:
        return entry != ir.like(entry, 0)

    def alters(self, entry: Expr) -> Expr:
        return entry.equal(ir.like(entry, 0))


class AdditiveMask(Mask):
    def __init__(self, args: Arguments, dtype: str, real: str) -> None:
        self.element = ELEMENTS[dtype]
        super().__init__(args, self.element.storage, real)

    def bias(self, entry: Expr) -> Expr:
        bias = self.element.widen(entry)
        if (self.element.real, self.real) == ("float64", "float32"):
            # A finite entry has to stay finite, or the lowest float64 would hide its key.
            lowest = tirx.min_value(self.real).astype("float64")
            too_low = tirx.all(bias < lowest, bias > ir.like(bias, -math.inf))
            bias = tirx.Select(too_low, lowest, bias)
        return bias.astype(self.real)


def make_mask(args: Arguments, dtype: str | None, real: str) -> Mask | None:
    if dtype is None:
        return None
    return BoolMask(args, real) if dtype == "bool" else AdditiveMask(args, dtype, real)
