"""The nodes of a traced expression, and the operations that make them.

Values are booleans, 64-bit integers, floats in the dtype of the kernel's sums, or doubles.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import FLOAT_DTYPES, FLOAT_KINDS

KINDS = ("bool", "int", *FLOAT_KINDS)  # in the order of promotion
_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
_MOST_FACTORS = 8  # a larger whole power is not worth multiplying out


class TraceError(TypeError, AttributeError):
    """A mod did something that cannot be compiled."""


class Node:
    """`detail` is a number's value, a load's table, or the dtype that a cast rounds to."""

    __slots__ = ("detail", "kind", "op", "operands")

    def __init__(self, op: str, kind: str, *operands: Node, detail: Any = None) -> None:
        self.op = op
        self.kind = kind
        self.operands = operands
        self.detail = detail


def kind_of(dtype: str) -> str:
    if dtype not in ("bool", *_INTEGERS, *FLOAT_DTYPES):
        raise TraceError(f"got dtype {dtype}, expected bool, a float, uint8 or a signed integer")
    return {"bool": "bool", "float64": "double"}.get(dtype, "int" if "int" in dtype else "float")


def load(table: View, indices: tuple[Node, ...]) -> Node:
    return Node("load", kind_of(table.dtype), *indices, detail=table)


def node(value: object) -> Node:
    """A traced value, a number, or a tensor with one element."""
    if type(value) is Node:
        return value
    if as_node := getattr(type(value), "as_node", None):
        found: Node = as_node(value)
        return found
    if isinstance(value, bool | np.bool_):
        return Node("number", "bool", detail=int(value))
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise TraceError(f"got the integer {value}, expected one that fits 64 bits")
        return Node("number", "int", detail=int(value))
    if isinstance(value, numbers.Real):
        return Node("number", "float", detail=float(value))
    if not hasattr(value, "shape"):
        raise TraceError(f"got a {type(value).__name__} as a value, expected a number")
    if math.prod(value.shape) != 1:
        raise TraceError(
            f"got a tensor of shape {tuple(value.shape)} as a value, expected one element: "
            "index it, as in `bias[h]`"
        )
    table = describe("a captured tensor", np.asarray(value) if np.isscalar(value) else value)
    return load(table, (node(0),) * len(table.shape))


def as_kind(value: object, kind: str) -> Node:
    x = node(value)
    if x.kind == kind:
        return x
    if x.op == "number" and kind in FLOAT_KINDS:  # so that 30 and 30.0 are one kernel
        return Node("number", kind, detail=float(x.detail))
    return Node("ne", "bool", x, as_kind(0, x.kind)) if kind == "bool" else Node("cast", kind, x)


def cast(value: object, dtype: str) -> Node:
    x = as_kind(value, kind_of(dtype))
    return x if dtype in ("bool", "int64", "float64") else Node("narrow", x.kind, x, detail=dtype)


def promoted(values: tuple[object, ...], lowest: str) -> list[Node]:
    nodes = list(map(node, values))
    kind = max(lowest, *(x.kind for x in nodes), key=KINDS.index)
    return [as_kind(x, kind) for x in nodes]


def operation(op: str, count: int, lowest: str, on_bools: str = "") -> Callable[..., Node]:
    """An operation on `count` values of one kind, at least `lowest`, that gives that kind."""

    def apply(*values: object) -> Node:
        if len(values) != count:
            raise TypeError(f"it takes {count} values here, and got {len(values)}")
        nodes = promoted(values, lowest)
        kind = nodes[0].kind
        if kind in FLOAT_KINDS and op in ("and", "or", "xor", "not", "shl", "shr"):
            raise TraceError(f"got a float in a bitwise {op}, expected booleans or integers")
        return Node(on_bools if kind == "bool" and on_bools else op, kind, *nodes)

    return apply


def comparison(op: str, swaps: bool = False) -> Callable[[object, object], Node]:
    return lambda a, b: Node(op, "bool", *promoted((b, a) if swaps else (a, b), "int"))


def where(condition: object, input: object, other: object) -> Node:
    choices = promoted((input, other), "bool")
    return Node("where", choices[0].kind, as_kind(condition, "bool"), *choices)


def power(base: object, exponent: object) -> Node:
    x, y = promoted((base, exponent), "int")
    if isinstance(exponent, int) and 1 <= exponent <= _MOST_FACTORS:
        return functools.reduce(_times, [x] * exponent)
    if x.kind != "int":
        return Node("pow", x.kind, x, y)
    # By squaring. Past 64, only an exponent's parity matters to a result that fits.
    both, smaller = operation("and", 2, "int"), operation("min", 2, "int")
    bits = smaller(Node("abs", "int", y), operation("or", 2, "int")(both(y, 1), 64))
    result, square = node(1), x
    for bit in range(7):
        result = _times(result, where(both(bits, 1 << bit), square, 1))
        square = _times(square, square)
    is_fraction = operation("and", 2, "bool")(
        comparison("lt")(y, 0), comparison("ne")(Node("abs", "int", x), 1)
    )
    return where(is_fraction, 0, result)


_times = operation("mul", 2, "int")
