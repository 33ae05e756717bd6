"""The logit of a query-key product."""

from __future__ import annotations

from tvm_attn.kernels import ir
from tvm_attn.kernels.functions import tanh
from tvm_attn.kernels.ir import Arguments, Expr


class Scaled:
    def __init__(self, args: Arguments, real: str) -> None:
        self.scale = ir.let("scale", args.scale.astype(real))

    def logit(self, product: Expr) -> Expr:
        return product * self.scale


class Softcapped:
    def __init__(self, args: Arguments, real: str) -> None:
        self.cap = ir.let("cap", args.softcap.astype(real))
        self.scale = ir.let("scale", (args.scale / args.softcap).astype(real))

    def logit(self, product: Expr) -> Expr:
        return self.cap * tanh(product * self.scale)


def make_score(args: Arguments, softcap: bool, real: str) -> Scaled | Softcapped:
    return (Softcapped if softcap else Scaled)(args, real)
