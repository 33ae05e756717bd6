"""A block of Relax bindings as a graph, and new bindings to put into it."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from numpy.typing import ArrayLike
from tvm import relax

from tvm_attn.relax import sizes
from tvm_attn.relax.sizes import Shape
from tvm_attn.runtime.tensors import numpy_dtype

# TVM has no type annotations, so these names only tell the reader what is meant.
Value = Any  # a Relax variable or constant, or a call that is not bound yet
Binding = Any  # a `VarBinding` or a `MatchCast`
Attrs = Any  # the attributes of a call


class Unfusable(Exception):
    """Says why an attention is left as it is."""


class Operation(NamedTuple):
    args: list[Value]
    attrs: Attrs = None


def shape_of(value: Value) -> Shape:
    shape = getattr(value.ty, "shape", None)
    dims = None if shape is None else shape.ty.values
    if dims is None:
        raise Unfusable(f"the shape of {getattr(value, 'name', 'an operand')} is unknown")
    return tuple(map(sizes.simplify, dims))


def dtype_of(value: Value) -> str:
    return str(value.ty.dtype)


def constant(value: ArrayLike, dtype: str | None = None) -> Value:
    array = np.asarray(value, dtype)
    return relax.const(tvm.runtime.tensor(array))


def array_of(value: Value) -> np.ndarray:
    """Returns a constant's elements without copying them."""
    tensor = value.value
    dtype = numpy_dtype(str(tensor.dtype))
    if not (count := math.prod(tensor.shape)):
        return np.empty(tuple(tensor.shape), dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), dtype).reshape(tuple(tensor.shape))


def as_shape(dims: Iterable[sizes.Size]) -> relax.ShapeExpr:
    return relax.ShapeExpr([sizes.expression(x) for x in dims])


def reshape(value: Value, dims: Iterable[sizes.Size]) -> Value:
    return relax.op.reshape(value, as_shape(dims))


def op_name(expr: Value) -> str:
    """Returns the name of the operator that is called, such as "nn.softmax", or else ""."""
    is_op = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return expr.op.name.removeprefix("relax.") if is_op else ""


def operands(expr: Value) -> Iterator[Value]:
    """Gives the variables that an expression reads."""
    if isinstance(expr, relax.Var):
        yield expr
    elif isinstance(expr, relax.Call | relax.Tuple):
        for part in expr.fields if isinstance(expr, relax.Tuple) else (expr.op, *expr.args):
            yield from operands(part)
    elif isinstance(expr, relax.TupleGetItem):
        yield from operands(expr.tuple_value)
    elif isinstance(expr, relax.If | relax.SeqExpr | relax.Function):
        yield from relax.analysis.free_vars(expr)


def live(bindings: Sequence[Binding], escaping: Iterable[Value]) -> list[Binding]:
    """Returns the bindings without the pure operators whose results nothing reads."""
    needed = set(escaping)
    kept = []
    for binding in reversed(bindings):
        value = binding.value
        is_pure = isinstance(value, relax.Var | relax.Tuple | relax.TupleGetItem) or (
            op_name(value) and value.op.get_attr("FPurity")
        )
        if binding.var in needed or not is_pure or isinstance(binding, relax.MatchCast):
            kept.append(binding)
            needed.update(operands(value))
    return kept[::-1]


class Graph:
    """The live bindings of a block. `escaping` are the variables that are read outside it."""

    def __init__(self, bindings: Sequence[Binding], escaping: set[Value]) -> None:
        self.escaping = escaping
        self.bindings = live(bindings, escaping)
        self.values = {x.var: x.value for x in self.bindings if isinstance(x, relax.VarBinding)}
        self.places = {binding.var: n for n, binding in enumerate(self.bindings)}
        self.users: dict[Value, list[Value]] = defaultdict(list)
        for binding in self.bindings:
            for operand in dict.fromkeys(operands(binding.value)):
                self.users[operand].append(binding.var)

    def producer(self, value: Value) -> tuple[str, Operation]:
        """Returns the name and operands of what computes a value.

        What changes nothing is a "copy".
        """
        expr: Value = self.values.get(value)
        if isinstance(expr, relax.TupleGetItem) and expr.index == 0:
            whole: Value = self.values.get(expr.tuple_value)
            if op_name(whole) == "nn.dropout":  # Relax has dropout only in its inference form.
                return "copy", Operation([whole.args[0]])
        if isinstance(expr, relax.Var | tvm.ir.GenericConst):
            return "copy", Operation([expr])
        if not (name := op_name(expr)):
            return "", Operation([])
        if name in ("astype", "reshape", "broadcast_to"):
            before, after = ((dtype_of(x), shape_of(x)) for x in (expr.args[0], value))
            if before[0] == after[0] and sizes.same_shape(before[1], after[1]):
                name = "copy"
        return name, Operation(list(expr.args), expr.attrs)

    def original(self, value: Value, *skipped: str) -> Value:
        """Returns the value as it was before any copies, and before any of these operators."""
        name, call = self.producer(value)
        return self.original(call.args[0], *skipped) if name in ("copy", *skipped) else value

    def number(self, value: Value) -> float | None:
        """Returns the number that all of a tensor's elements are, if that is known."""
        if isinstance(value, tvm.ir.GenericConst):
            if sizes.equals(sizes.product(shape_of(value)), 1):
                return float(value.value.numpy().item())
            return None
        name, call = self.producer(value)
        if name in ("copy", "broadcast_to", "reshape", "expand_dims", "astype"):
            found = self.number(call.args[0])
            with np.errstate(all="ignore"):
                return found and float(np.asarray(found).astype(dtype_of(value)))
        if name in ("full", "full_like"):
            return self.number(call.args[1])
        if name in ("sqrt", "rsqrt") and (found := self.number(call.args[0])) and found > 0:
            return float(found ** (0.5 if name == "sqrt" else -0.5))
        return {"zeros": 0.0, "zeros_like": 0.0, "ones": 1.0, "ones_like": 1.0}.get(name)

    def factor(self, value: Value) -> tuple[Value, float] | None:
        """Returns `(x, c)` if `value` is x times the number c, and has x's shape."""
        name, call = self.producer(value)
        for side in {"multiply": (0, 1), "divide": (0,)}.get(name, ()):
            x = call.args[side]
            number = self.number(call.args[1 - side])
            if number and np.isfinite(number) and sizes.same_shape(shape_of(x), shape_of(value)):
                return x, number if name == "multiply" else 1 / number
        return None

    def only_user(self, value: Value) -> Value | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.escaping else None

    def only_leads_to(self, value: Value, end: Value) -> bool:
        """Whether nothing needs `value` once `end` is computed in another way."""
        pending = [value]
        seen = {end}
        while pending:
            if (one := pending.pop()) not in seen:
                if one in self.escaping or self.places[one] > self.places[end]:
                    return False
                seen.add(one)
                pending += self.users[one]
        return True


class Emitter:
    """Binds nested calls one by one, and keeps the bindings."""

    def __init__(self, is_dataflow: bool) -> None:
        self.bindings: list[Binding] = []
        self._builder = relax.BlockBuilder()
        self._kind = relax.DataflowVar if is_dataflow else relax.Var

    def __call__(self, expr: Value) -> Value:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self(x) for x in expr.fields])
        if not op_name(expr):
            return expr
        call = relax.Call(expr.op, [self(x) for x in expr.args], expr.attrs, expr.ty_args)
        call = self._builder.normalize(call)
        self.bindings.append(relax.VarBinding(self._kind("attention", call.ty), call))
        return self.bindings[-1].var
