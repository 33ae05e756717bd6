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

    def logit(self, product: Expr) -> Expr:
        return self.cap * tanh(product * self.scale)

    def chain(self, gradient: Expr, logit: Expr) -> Expr:
        share = ir.let("share", logit / self.cap)
        zero = ir.like(logit, 0)
        slope = ir.like(logit, 1) - share * share
        return tirx.Select(gradient.equal(zero), zero, gradient * slope)  # a hidden NaN stops here


def make_score(args: Arguments, softcap: bool, real: str) -> Scaled | Softcapped:
    return (Softcapped if softcap else Scaled)(args, real)
