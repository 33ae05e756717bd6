"""Differentiates a score mod, from its result back to the score and the tensors that it loads."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.flex.mods import Known
from tvm_attn.kernels.flex.operations import ON_FLOATS
from tvm_attn.kernels.tir import functions, ir
from tvm_attn.kernels.tir.ir import Expr, like
from tvm_attn.spec import FLOAT_KINDS


def _indicator(condition: Expr, like_this: Expr) -> Expr:
    return tirx.Select(condition, like(like_this, 1), like(like_this, 0))


def _shared(y: Expr, a: Expr, b: Expr) -> list[Expr]:
    """Returns the slopes of a minimum or a maximum. As in PyTorch, a tie splits evenly."""
    first = tirx.Select(a.equal(b), like(y, 0.5), _indicator(y.equal(a), y))
    return [first, like(y, 1) - first]


def _of_power(y: Expr, a: Expr, b: Expr) -> list[Expr]:
    zero = like(y, 0)
    by_base = tirx.Select(b.equal(zero), zero, b * ON_FLOATS["pow"](a, b - like(y, 1)))
    return [by_base, tirx.Select(tirx.all(a.equal(zero), b >= zero), zero, y * functions.log(a))]


# A rule takes the result and the operands, and gives the slope by each operand. Roundings have no
# rule.
_RULES: dict[str, Callable[..., list[Expr]]] = {
    "add": lambda y, a, b: [like(y, 1), like(y, 1)],
    "sub": lambda y, a, b: [like(y, 1), like(y, -1)],
    "mul": lambda y, a, b: [b, a],
    "div": lambda y, a, b: [like(y, 1) / b, y / b * like(y, -1)],
    "mod": lambda y, a, b: [like(y, 1), (y - a) / b],
    "fmod": lambda y, a, b: [like(y, 1), (y - a) / b],
    "neg": lambda y, a: [like(y, -1)],
    "abs": lambda y, a: [_indicator(a > like(y, 0), y) - _indicator(a < like(y, 0), y)],
    "min": _shared,
    "max": _shared,
    "where": lambda y, c, a, b: [None, _indicator(c, y), _indicator(tirx.Not(c), y)],
    "narrow": lambda y, a: [like(y, 1)],
    "exp": lambda y, a: [y],
    "exp2": lambda y, a: [y * like(y, math.log(2))],
    "expm1": lambda y, a: [functions.exp(a)],
    "log": lambda y, a: [like(y, 1) / a],
    "log2": lambda y, a: [like(y, 1 / math.log(2)) / a],
    "cast": lambda y, a: [like(y, 1)],
    "log1p": lambda y, a: [like(y, 1) / (a + like(y, 1))],
    "sqrt": lambda y, a: [like(y, 0.5) / y],
    "tanh": lambda y, a: [like(y, 1) - y * y],
    "sigmoid": lambda y, a: [y - y * y],
    "cdf": lambda y, a: [functions.exp(a * a * like(y, -0.5)) * like(y, (2 * math.pi) ** -0.5)],
    "erf": lambda y, a: [functions.exp(a * a * like(y, -1)) * like(y, 2 / math.sqrt(math.pi))],
    "tan": lambda y, a: [like(y, 1) + y * y],
    "sin": lambda y, a: [ON_FLOATS["cos"](a)],
    "cos": lambda y, a: [ON_FLOATS["sin"](a) * like(y, -1)],
    "pow": _of_power,
}


def backpropagate(known: Known, gradient: Expr) -> dict[int, Expr]:
    """Returns the gradient of each instruction that the result's `gradient` reaches."""
    program = known.mod.program
    varies = set[int]()
    for n, x in enumerate(program):
        is_source = x.op in ("score", "load")
        if x.kind in FLOAT_KINDS and (is_source or (x.op in _RULES and varies & set(x.operands))):
            varies.add(n)
    found = {len(program) - 1: gradient}
    for n, x in reversed(list(enumerate(program))):
        if n not in found or n not in varies or x.op not in _RULES:
            continue
        own = ir.opaque("gradient", found[n])
        zero = like(own, 0)
        slopes = _RULES[x.op](*(known.values[m].expr for m in (n, *x.operands)))
        for m, slope in zip(x.operands, slopes, strict=True):
            if m in varies:
                # A hidden pair, or a branch not taken, passes on 0 even if its slope is NaN.
                term = tirx.Select(own.equal(zero), zero, own * slope)
                term = term.astype(ir.dtype_of(known.values[m].expr))
                found[m] = found[m] + term if m in found else term
    return {n: value.astype(known.mod.real) for n, value in found.items() if n in varies}
