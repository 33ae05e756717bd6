"""What happens to the scores between the first product and the softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import relax

from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Graph, Unfusable, Value, constant, dtype_of, shape_of
from tvm_attn.spec import FLOAT_DTYPES, real_of

_LONGEST_CHAIN = 16
_ABSORBING = -1e30  # Adding a score to a number below this leaves that number as it is.
_HIDING = -1e9  # A key whose score is replaced by this gets no weight beside any real score.


class Change(NamedTuple):
    """One operation on the scores, with its other operand as a `tensor` or a `number`."""

    kind: str  # "keep", "scale", "tanh", "add", "subtract", "show", "hide" or "maximum"
    result: Value
    tensor: Value = None
    number: float = 0.0


def trace(graph: Graph, value: Value, depth: int = _LONGEST_CHAIN) -> tuple[Value, list[Change]]:
    """Returns the product that `value` comes from, and the changes since, in their order."""
    name, _ = graph.producer(value)
    if name == "matmul":
        return value, []
    problem = Unfusable(f"the scores pass through {name}" if name else "no matmul gives the scores")
    for earlier, change in _candidates(graph, value) if depth else ():
        if sizes.same(*(sizes.product(shape_of(x)) for x in (earlier, value))):
            try:
                product, changes = trace(graph, earlier, depth - 1)
                return product, [*changes, change]
            except Unfusable as error:
                problem = error if "pass through" in str(error) else problem
    raise problem


def _candidates(graph: Graph, value: Value) -> list[tuple[Value, Change]]:
    """Returns each operand that might be the scores, with the change that it would undergo."""
    name, (args, _) = graph.producer(value)
    if found := graph.factor(value):
        return [(found[0], Change("scale", value, number=found[1]))]
    if name in ("copy", "reshape") or (name == "astype" and dtype_of(args[0]) in FLOAT_DTYPES):
        return [(args[0], Change("keep", value))]
    if name == "tanh":
        return [(args[0], Change("tanh", value))]
    if name in ("add", "subtract"):
        sides = (0, 1) if name == "add" else (0,)
        return [(args[n], Change(name, value, args[1 - n])) for n in sides]
    if name == "where":
        fills = ((n, kind, graph.number(args[3 - n])) for n, kind in ((1, "show"), (2, "hide")))
        return [(args[n], Change(kind, value, args[0], x)) for n, kind, x in fills if x is not None]
    if name == "maximum" and (floor := graph.number(args[1])) and floor <= _ABSORBING:
        return [(args[0], Change(name, value, number=floor))]
    return []


def combine(
    changes: list[Change], scale: float, dtype: str, as_mask: Callable[[Change], Value]
) -> tuple[float, float, Value | None]:
    """Turns the changes into the kernel's scale, softcap and mask."""
    cap = 0.0
    masking = list[Change]()
    for change in changes:
        if change.kind == "tanh":
            if cap or masking:
                raise Unfusable("tanh comes after the mask, or twice")
            cap = 1.0
        elif change.kind == "scale":
            if change.number < 0 and (cap or masking):
                raise Unfusable("the scores change sign after the mask or softcap")
            # `scale` stays outside the cap's division, where the kernel has it.
            scale, cap = scale * change.number, cap * change.number
            if masking:
                masking.append(change)
        elif change.kind != "keep":
            masking.append(change)
    return scale, cap, _mask(masking, dtype, as_mask) if masking else None


def _mask(changes: list[Change], dtype: str, as_mask: Callable[[Change], Value]) -> Value:
    first = changes[0]
    real = real_of(dtype)
    if len(changes) == 1 and first.kind == "add":
        return as_mask(first)
    if len(changes) == 1 and first.number == -math.inf and first.kind in ("show", "hide"):
        return as_mask(first) if first.kind == "show" else relax.op.logical_not(as_mask(first))
    bias = constant(0, real)
    for change in changes:
        number = constant(change.number, real)
        if change.kind in ("add", "subtract"):
            term = as_mask(change)
            term = term if dtype_of(change.tensor) == real else relax.op.astype(term, real)
            bias = getattr(relax.op, change.kind)(bias, term)
        elif change.kind in ("scale", "maximum"):
            bias = (relax.op.multiply if change.kind == "scale" else relax.op.maximum)(bias, number)
        else:
            fill = constant(_fill(change, len(changes) == 1, real), real)
            sides = (bias, fill) if change.kind == "show" else (fill, bias)
            bias = relax.op.where(as_mask(change), *sides)
    fills = [x for x in changes if x.kind in ("show", "hide") and x.number > -math.inf]
    return _hiding(bias, real) if any(shape_of(x.tensor) for x in fills) else bias


def _hiding(bias: Value, real: str) -> Value:
    """Gives -inf to each key that has no weight beside the best of its row.

    The graph had replaced that key's score, but a NaN or a huge score would outlast a finite bias.
    """
    is_low = relax.op.less_equal(bias, constant(_ABSORBING, real))
    best = relax.op.max(bias, [-1], keepdims=True)
    has_better = relax.op.less(constant(_ABSORBING / 2, real), best)
    return relax.op.where(relax.op.logical_and(is_low, has_better), constant(-math.inf, real), bias)


def _fill(change: Change, is_alone: bool, real: str) -> float:
    """Returns the bias that gives the softmax which replacing the score would have given."""
    if change.number <= _ABSORBING:
        return change.number
    is_half = dtype_of(change.result) == "float16"
    if is_alone and change.number <= (float(np.finfo("float16").min) if is_half else _HIDING):
        return float(np.finfo(real).min)
    raise Unfusable(f"hidden scores become {change.number:g}, which may not hide them")
