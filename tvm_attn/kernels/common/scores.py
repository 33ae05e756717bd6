"""The logit of a query-key product."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.functions import tanh
from tvm_attn.kernels.tir.ir import Arguments, Expr


class Scaled:
    def __init__(self, args: Arguments, real: str) -> None:
        self.scale = ir.let("scale", args.scale.astype(real))

    def logit(self, product: Expr) -> Expr:
        return product * self.scale

    def chain(self, gradient: Expr, logit: Expr) -> Expr:
        """From a logit's gradient, that of the scaled product."""
        return gradient


class Softcapped:
    def __init__(self, args: Arguments, real: str) -> None:
        self.cap = ir.let("cap", args.softcap.astype(real))
        self.scale = ir.let("scale", (args.scale / args.softcap).astype(real))
        inverse = tirx.min(ir.like(self.cap, 1) / self.cap, tirx.max_value(real))
        self._inverse = ir.let("inverse_cap", inverse)

    def logit(self, product: Expr) -> Expr:
        return self.cap * tanh(product * self.scale)

    def chain(self, gradient: Expr, logit: Expr) -> Expr:
        # The slope is 1 - tanh^2. In this form it is exactly 0 at the cap, with no division.
        gap = ir.let("gap", (self.cap - tirx.abs(logit)) * self._inverse)
        zero = ir.like(logit, 0)
        slope = gap * (ir.like(logit, 2) - gap)
        return tirx.Select(gradient.equal(zero), zero, gradient * slope)  # a hidden NaN stops here


def make_score(args: Arguments, softcap: bool, real: str) -> Scaled | Softcapped:
    return (Softcapped if softcap else Scaled)(args, real)
