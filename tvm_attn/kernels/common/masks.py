"""Visibility by a mask tensor."""

from __future__ import annotations

import math

from tvm import tirx

from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Arguments, Expr
from tvm_attn.kernels.tir.operands import Operand


class Mask:
    """A mask is a tensor over (b, h, i, j) whose entries are added to the scores.

    An entry of -inf hides its key.
    """

    def __init__(self, args: Arguments, dtype: str, real: str) -> None:
        self.tensor = Operand(args, "mask", [dtype])
        self.element = ELEMENTS[dtype]
        self.real = real
        self.same_for_all_rows = tirx.all(*(x.equal(0) for x in self.tensor.strides[1:3]))

    def entry(self, sequence: Sequence, head: Expr, query: Expr, key: Expr) -> Expr:
        return self.tensor.data[self.tensor.offset(sequence.batch, head, query, key)]

    def is_neutral(self, sequence: Sequence, first: Expr, count: Expr) -> Expr:
        """Whether the mask is known, without a look, to leave these keys' scores as they are."""
        return tirx.const(False, "bool")

    def scan(self, entry: ir.Entry, rows: Expr, keys: Expr, is_neutral: Expr) -> tuple[Expr, Expr]:
        """Whether any `entry(row, key)` shows its key, and whether any alters its score."""
        shown = ir.variable("shown", "uint8")
        altered = ir.variable("altered", "uint8")
        ir.assign(shown, is_neutral.astype("uint8"))
        ir.assign(altered, 0)
        distinct = tirx.Select(self.same_for_all_rows, ir.index(1), ir.index(rows))
        distinct = tirx.Select(is_neutral, ir.index(0), distinct)
        undecided = (shown & altered).equal(ir.like(shown, 0))
        with ir.loop("row", distinct) as i, ir.when(undecided), ir.loop("key", keys) as j:
            ir.assign(shown, shown | self.shows(entry(i, j)).astype("uint8"))
            ir.assign(altered, altered | self.alters(entry(i, j)).astype("uint8"))
        return shown.astype("bool"), altered.astype("bool")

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
    def bias(self, entry: Expr) -> Expr:
        zero = tirx.const(0, self.real)
        return tirx.Select(self.shows(entry), zero, ir.like(zero, -math.inf))

    def shows(self, entry: Expr) -> Expr:
        return entry != ir.like(entry, 0)

    def alters(self, entry: Expr) -> Expr:
        return entry.equal(ir.like(entry, 0))


class AdditiveMask(Mask):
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
    return (BoolMask if dtype == "bool" else AdditiveMask)(args, dtype, real)
