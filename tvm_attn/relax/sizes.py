"""Arithmetic on the sizes of tensors, which are integers or symbolic expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import tirx

Size = Any  # an int, or a TIR expression of int64
Shape = tuple[Size, ...]
# This starts the name of a symbol that is read from a tensor, and so may be negative.
SIGNED = "value of "
_LARGEST = 2**40


def symbol(name: str) -> Size:
    return tirx.Var(name, "int64")


def expression(size: Size) -> Size:
    return tirx.IntImm("int64", size) if isinstance(size, int) else size


def simplify(size: Size) -> Size:
    """Simplifies a size, to an `int` wherever its value is known."""
    if isinstance(size, int | tirx.IntImm):
        return int(size)
    if isinstance(size, tirx.Var):
        return size
    analyzer = tvm.sym.Analyzer()
    for var in tirx.analysis.undefined_vars(size):
        lowest = -_LARGEST if var.name.startswith(SIGNED) else 0
        analyzer.update(var, tvm.sym.ConstIntBound(lowest, _LARGEST))
    size = analyzer.simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def equals(size: Size, number: int) -> bool:
    return isinstance(size, int) and size == number


def same(a: Size, b: Size) -> bool:
    """Whether they are provably equal."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return expression(a).same_as(expression(b)) or equals(simplify(a - b), 0)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is provable."""
    return equals(simplify(expression(a) <= expression(b)), 1)


def smaller(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else tirx.min(*map(expression, (a, b)))


def larger(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else tirx.max(*map(expression, (a, b)))


def product(sizes: Iterable[Size]) -> Size:
    return simplify(math.prod(sizes))


def quotient(above: Iterable[Size], below: Iterable[Size]) -> Size:
    """Divides one product by another, and cancels symbolic factors, which TVM does not."""
    kept = _factors(above)
    divisors = []
    for factor in _factors(below):
        match = next((n for n, x in enumerate(kept) if same(x, factor)), None)
        if match is None:
            divisors.append(factor)
        else:
            del kept[match]
    divisor = product(divisors)
    if equals(divisor, 0):
        raise ValueError("a size of -1 cannot be worked out beside one of 0")
    return simplify(product(kept) // divisor)


def _factors(sizes: Iterable[Size]) -> list[Size]:
    nested = (
        _factors(map(simplify, (x.a, x.b))) if isinstance(x, tirx.Mul) else [x] for x in sizes
    )
    return [factor for factors in nested for factor in factors]


def is_clamped(size: Size) -> bool:
    parts = (getattr(size, name, None) for name in "ab")
    return isinstance(size, tirx.Min | tirx.Max) or any(
        is_clamped(x) for x in parts if x is not None
    )
