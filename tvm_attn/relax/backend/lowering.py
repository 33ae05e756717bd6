"""Turns each Relax operator into fusable tensors, or else hands it to TVM's own definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx, topi

from tvm_attn.kernels.model.nodes import REDUCTIONS, arithmetic_of
from tvm_attn.kernels.model.operations import OPERATIONS
from tvm_attn.relax import sizes, views
from tvm_attn.relax.backend.expansions import EXPANSIONS
from tvm_attn.relax.backend.plan import Word
from tvm_attn.relax.backend.products import product
from tvm_attn.relax.backend.tensors import Axis, Dims, Tensor, Tensors, whole_axis
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import (
    Attrs,
    Binding,
    Unfusable,
    Value,
    array_of,
    as_shape,
    dtype_of,
    op_name,
    shape_of,
)
from tvm_attn.relax.site import PLACEHOLDER

_RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten")
_DIVISIONS = ("divide", "mod", "floor_mod")

_ATTENTION = ("nn.attention", "nn.attention_bias", "nn.attention_var_len")
# TVM's code for these takes addresses from the data, and does not check them.
_UNCHECKED = ("reverse_sequence", "nn.nll_loss", "vision.", "grad.")


class Blocked(Exception):
    """An operand is missing, because of an obstacle before it."""


class Lowering:
    """Lowers a function's bindings one by one.

    `read_sizes` gives the elements of an int64 vector, which has to be computed by then.
    """

    def __init__(
        self,
        module: tvm.IRModule,
        tensors: Tensors,
        fusion: Fusion,
        read_sizes: Callable[[Tensor], list[Word]],
    ) -> None:
        self.module = module
        self.tensors = tensors
        self.fusion = fusion
        self.read_sizes = read_sizes
        self.plan = tensors.plan
        self.values = dict[Value, Any]()

    def of(self, value: Value) -> Any:
        if isinstance(value, relax.Tuple):
            return [self.of(x) for x in value.fields]
        if isinstance(value, relax.TupleGetItem):
            return self.of(value.tuple_value)[value.index]
        if isinstance(value, relax.ShapeExpr):
            return [self.plan.size(x) for x in value.values]
        if tvm.ir.is_prim_expr(value):
            return self.plan.size(value)
        if value not in self.values and isinstance(value, tvm.ir.GenericConst):
            self.values[value] = self.tensors.constant(array_of(value))
        if value not in self.values:
            raise Blocked
        return self.values[value]

    def dims(self, value: Value) -> Dims:
        try:
            return tuple(map(self.plan.size, shape_of(value)))
        except Unfusable:
            raise ValueError("the shape of its result depends on the data") from None

    def bind(self, binding: Binding) -> None:
        var, value = binding.var, binding.value
        if isinstance(value, relax.If | relax.Function):
            raise ValueError("a compiled model has no branches, loops or closures")
        if isinstance(value, relax.Call) and not op_name(value):
            raise ValueError("a compiled model can call only operators and TensorIR functions")
        self.values[var] = found = self._call(var, value) if op_name(value) else self.of(value)
        if isinstance(binding, relax.MatchCast) and isinstance(binding.ty, relax.ShapeType):
            self._match(binding.ty.values, found)
        elif isinstance(binding, relax.MatchCast) and isinstance(found, Tensor):
            with suppress(Unfusable):
                self._match(shape_of(var), found.shape)

    def stand_in(self, var: Value) -> None:
        """Gives a variable that has no code a value, so that later obstacles are found too."""
        if isinstance(var.ty, relax.TensorType):
            with suppress(ValueError):
                self.values[var] = self.tensors.make("given", dtype_of(var), self.dims(var))

    def _match(self, declared: Sequence[sizes.Size], found: Sequence[Word]) -> None:
        for size, word in zip(declared, found, strict=True):
            if isinstance(size, tirx.Var):
                self.plan.symbols.setdefault(size, word)
            problem = f"the shape {list(found)} is not {list(declared)}"
            self.plan.require_equal(self.plan.size(size), word, problem)

    def _call(self, var: Value, call: Value) -> Any:
        name = op_name(call)
        tensors = self.tensors
        if name in ("call_tir", "call_dps_packed", "call_pure_packed"):
            return self._foreign(var, call)
        if name in _ATTENTION:
            raise ValueError(self._why_left())
        if name == "assert_op":
            holds = tensors.reshape(tensors.astype(self.of(call.args[0]), "int64"), (1,))
            self.plan.require(
                self.read_sizes(holds)[0], call.args[1].value or "an assertion failed"
            )
            return []
        if name == "shape_of":
            return list(self.of(call.args[0]).shape)
        if name == "tensor_to_shape":
            return self.read_sizes(self.of(call.args[0]))
        if name in EXPANSIONS and EXPANSIONS[name].applies(call):
            return self._expanded(lambda b: EXPANSIONS[name].emit(b, call))
        rule = getattr(self, f"_{name.removeprefix('nn.')}", None)
        is_known = rule or name in (*OPERATIONS, *REDUCTIONS, *_RESHAPES)
        if not is_known:
            return self._legalized(call)
        shape = self.dims(var)
        dtype = dtype_of(var)
        args = [self.of(x) for x in call.args]
        if rule:
            return rule(shape, dtype, call.attrs, *args)
        if name in _RESHAPES:
            return tensors.reshape(args[0], shape)
        if name in REDUCTIONS:
            wide = tensors.astype(args[0], "uint8" if dtype == "bool" else dtype)
            reduced = tensors.reduce(name, wide, _axes(call.attrs, wide))
            return tensors.reshape(tensors.astype(reduced, dtype), shape)
        if (
            name in _DIVISIONS
            and "int" in dtype
            and not (args[1].op == "number" and args[1].attrs[0])
        ):
            args[1] = tensors.elementwise("divisor", args[1:])
        return tensors.elementwise(name, args, shape, dtype)

    def _foreign(self, var: Value, call: Value) -> Any:
        """Lowers a call of attention, or of a function that TVM has defined."""
        callee = call.args[0]
        is_extern = isinstance(callee, relax.ExternFunc)
        if is_extern and callee.global_symbol == PLACEHOLDER:
            raise ValueError(self._why_left())
        if not (
            callee.global_symbol in self.fusion.sites
            if is_extern
            else _is_whole(self.module[callee])
        ):
            raise ValueError("it calls a function of TVM's runtime, which a compiled model lacks")
        args = [x for part in call.args[1:] for x in self.of(part)]
        inputs = [x for x in args if isinstance(x, Tensor)]
        if is_extern:
            site = self.fusion.sites[callee.global_symbol]
            return self.tensors.make(
                "attention", dtype_of(var), self.dims(var), inputs, content=site
            )
        is_tuple = isinstance(var.ty, relax.TupleType)
        kinds = [relax.Var("result", x) for x in (var.ty.fields if is_tuple else [var.ty])]
        results: list[Tensor] = []
        content = self.module[callee], args, results
        whole = self.tensors.make("legalized", "bool", (), inputs, content=content)
        for n, kind in enumerate(kinds):
            results.append(
                self.tensors.make("result", dtype_of(kind), self.dims(kind), [whole], (n,))
            )
        return results if is_tuple else results[0]

    def _why_left(self) -> str:
        """An attention operator has no other form to fall back on."""
        reasons = dict(self.fusion.report.left)
        return reasons.get(self.plan.label, "its attention cannot be fused")

    def _legalized(self, call: Value) -> Any:
        legalize = _cumsum if op_name(call) == "cumsum" else call.op.get_attr("FLegalize")
        if not legalize:
            raise ValueError(f"there is no CPU code for Relax's {op_name(call)}")
        if op_name(call).startswith(_UNCHECKED):
            raise ValueError(f"TVM's code for {op_name(call)} does not check its indices")
        symbols: dict[Word, sizes.Size] = {}
        args = [self._with_plain_sizes(x, symbols) for x in call.args]

        def emit(b: Builder) -> Value:
            plain = b.blocks.normalize(relax.Call(call.op, args, call.attrs, call.ty_args))
            if (result := legalize(b.blocks, plain)).same_as(plain):
                raise ValueError(f"there is no CPU code for Relax's {op_name(call)} in this form")
            return result

        result = self._expanded(emit)
        if isinstance(result, Tensor):
            return self.tensors.astype(result, dtype_of(call))
        pairs = zip(result, call.ty.fields, strict=True)
        return [self.tensors.astype(x, str(kind.dtype)) for x, kind in pairs]

    def _expanded(self, emit: Callable[[Builder], Value]) -> Any:
        """Lowers the bindings that `emit` makes, and gives the value that it returns."""
        b = Builder()
        with b.blocks.function("expanded", []), ExitStack() as end:
            results: list[Value] = []
            # The function is closed after an error too, or TVM would warn of its open block.
            end.callback(lambda: b.blocks.emit_func_output(results))
            try:
                results.append(emit(b))
            except Unfusable:
                raise ValueError("the shape of an operand depends on the data") from None
        outer = self.module
        self.module = b.blocks.get()
        body = self.module["expanded"].body
        try:
            for binding in (x for block in body.blocks for x in block.bindings):
                self.bind(binding)
        finally:
            self.module = outer
        return self.of(body.body)[0]

    def _with_plain_sizes(self, value: Value, symbols: dict[Word, sizes.Size]) -> Value:
        """Returns an operand that suits TVM's own definitions.

        They compare sizes by identity, which two formulas never share, so each size becomes a
        symbol. In 16 bits they round after every operation or have no code, so they get float32.
        """
        if isinstance(value, relax.Tuple):
            return relax.Tuple([self._with_plain_sizes(x, symbols) for x in value.fields])
        if not isinstance(value.ty, relax.TensorType):
            return value
        tensor = self.tensors.astype(self.of(value), arithmetic_of(dtype_of(value)))
        dims = [
            x if isinstance(x, int) else symbols.setdefault(x, sizes.symbol(f"n{len(symbols)}"))
            for x in tensor.shape
        ]
        self.plan.symbols |= {symbol: word for word, symbol in symbols.items()}
        plain = relax.Var("operand", relax.TensorType(as_shape(dims), tensor.dtype))
        self.values[plain] = tensor
        return plain

    # The rules. Each takes the result's shape and dtype, the attributes and the arguments.

    def _astype(self, _shape: Dims, dtype: str, _attrs: Attrs, x: Tensor) -> Tensor:
        return self.tensors.astype(x, dtype)

    def _add(self, shape: Dims, _dtype: str, _attrs: Attrs, *terms: Tensor) -> Tensor:
        for x, other in (terms, terms[::-1]):
            if x.op == "erf" and x.shape == shape and (other.op, other.attrs) == ("number", (1,)):
                return self.tensors.elementwise("one_plus_erf", x.inputs)  # as in GELU
        return self.tensors.elementwise("add", terms, shape)

    def _power(self, shape: Dims, dtype: str, _attrs: Attrs, x: Tensor, exponent: Tensor) -> Tensor:
        tensors = self.tensors
        if exponent.op == "number" and exponent.attrs[0] in (2, 3):
            square = tensors.elementwise("multiply", [x, x], shape)
            return (
                square if exponent.attrs[0] == 2 else tensors.elementwise("multiply", [square, x])
            )
        real = dtype if "float" in dtype else "float64"
        operands = [tensors.astype(one, real) for one in (x, exponent)]
        return tensors.astype(tensors.elementwise("power", operands, shape), dtype)

    def _permute_dims(self, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
        return self.tensors.permute(x, views.permutation(attrs, len(shape)))

    def _broadcast_to(self, shape: Dims, _dtype: str, _attrs: Attrs, x: Tensor, _: Any) -> Tensor:
        self.tensors.require_sizes(shape)
        return self.tensors.broadcast(x, shape, may_stretch=True)

    def _strided_slice(
        self, shape: Dims, _dtype: str, _attrs: Attrs, x: Tensor, *cuts: Any
    ) -> Tensor:
        axes: list[Axis] = [whole_axis(n) for n in range(len(shape))]
        if x.op == "constant" and all(isinstance(n, int) for cut in cuts for n in cut):
            spans = {axis: slice(*span) for axis, *span in zip(*cuts, strict=True)}
            part = x.content[tuple(spans.get(n, slice(None)) for n in range(len(shape)))]
            if part.shape == shape:  # A slice of a weight stays a constant, and so is packed too.
                return self.tensors.constant(part)
        self.tensors.require_sizes(shape)
        for axis, start, stop, stride in zip(*cuts, strict=True):
            axes[axis] = (axis, start, stride)
            size = x.shape[axis]
            inside = self.plan.compute("less", stop, self.plan.compute("add", size, 1))
            self.plan.require(inside, f"it needs {stop} entries of an axis that has {size}")
        return self.tensors.view(x, shape, axes)

    def _arange(
        self, shape: Dims, dtype: str, _attrs: Attrs, start: Word, _: Word, stride: Word
    ) -> Tensor:
        return self.tensors.astype(
            self.tensors.make("arange", "int64", shape, (), (start, stride)), dtype
        )

    def _shape_to_tensor(self, shape: Dims, dtype: str, _attrs: Attrs, words: list[Word]) -> Tensor:
        return self.tensors.make("sizes", dtype, shape, (), tuple(words))

    def _concat(self, shape: Dims, dtype: str, attrs: Attrs, pieces: list[Tensor]) -> Tensor:
        axis = int(attrs.axis) % len(shape)
        problem = f"cannot join {[list(x.shape) for x in pieces]} along axis {axis}"
        for piece in pieces:
            for n in set(range(len(shape))) - {axis}:
                self.plan.require_equal(piece.shape[n], shape[n], problem)
        is_appended = axis == 0 and pieces[0].storage.op == "given"
        return self.tensors.make(
            "appended" if is_appended else "concat", dtype, shape, pieces, (axis,)
        )

    def _take(self, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor, index: Tensor) -> Tensor:
        axis = int(attrs.axis) % len(x.shape)
        added = len(index.shape) - 1
        size = x.shape[axis]
        is_fixed = (index.op, index.shape) == ("number", ())  # One fixed entry needs no gather.
        if is_fixed and isinstance(size, int) and -size <= index.attrs[0] < size:
            walked = [whole_axis(n - (n > axis)) for n in range(len(x.shape))]
            walked[axis] = (None, index.attrs[0] % size, 0)
            return self.tensors.view(x, shape, walked)
        axes = [None if n == axis else n + added * (n > axis) for n in range(len(x.shape))]
        index = self.tensors.reshape(index, index.shape + (1,) * (len(x.shape) - axis - 1))
        return self.tensors.gather(x, shape, axes, [index])

    def _gather_elements(
        self, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor, index: Tensor
    ) -> Tensor:
        axes = [None if n == int(attrs.axis) % len(shape) else n for n in range(len(shape))]
        for n in (n for n in axes if n is not None):
            is_inside = self.plan.compute("less", shape[n], self.plan.compute("add", x.shape[n], 1))
            self.plan.require(
                is_inside, f"the indices {list(shape)} outgrow the data {list(x.shape)}"
            )
        return self.tensors.gather(x, shape, axes, [index])

    def _gather_nd(
        self, shape: Dims, _dtype: str, attrs: Attrs, x: Tensor, index: Tensor
    ) -> Tensor:
        batch = int(attrs.batch_dims)
        *lead, depth = index.shape
        assert isinstance(depth, int)
        for ours, theirs in zip(x.shape[:batch], lead, strict=False):
            self.plan.require_equal(ours, theirs, "the data and the indices differ in their batch")
        spread = (*lead, *[1] * (len(shape) - len(lead)))
        walked = [whole_axis(n) for n in range(len(lead))]
        parts = [self.tensors.view(index, spread, [*walked, (None, n, 0)]) for n in range(depth)]
        axes = [*range(batch), *[None] * depth, *range(len(lead), len(shape))]
        return self.tensors.gather(x, shape, axes, parts)

    def _mean(self, shape: Dims, dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
        tensors = self.tensors
        axes = _axes(attrs, x)
        real = arithmetic_of(dtype)
        count = self.plan.product([x.shape[n] for n in axes])
        divisor = tensors.size(count)
        total = tensors.reduce("sum", tensors.astype(x, real), axes)
        mean = tensors.elementwise("divide", [total, tensors.astype(divisor, real)])
        return tensors.reshape(tensors.astype(mean, dtype), shape)

    def _softmax(self, _shape: Dims, dtype: str, attrs: Attrs, x: Tensor) -> Tensor:
        tensors = self.tensors
        axes = [int(attrs.axis) % len(x.shape)]
        x = tensors.astype(x, arithmetic_of(dtype))
        shifted = tensors.elementwise("subtract", [x, tensors.reduce("max", x, axes)])
        weights = tensors.elementwise("exp", [shifted])
        shares = tensors.elementwise("divide", [weights, tensors.reduce("sum", weights, axes)])
        return tensors.astype(shares, dtype)

    def _quantize(self, shape: Dims, dtype: str, attrs: Attrs, x: Tensor, *pair: Tensor) -> Tensor:
        tensors = self.tensors
        scale, zero = self._pair(shape, attrs, pair)
        limits = np.iinfo(dtype)
        levels = tensors.elementwise("divide", [tensors.astype(x, "float32"), scale])
        levels = tensors.elementwise("add", [tensors.elementwise("round", [levels]), zero])
        low, high = (tensors.number(limit, "float32", ()) for limit in (limits.min, limits.max))
        # NaN takes the lowest level, as in ONNX Runtime. Its cast would differ from CPU to CPU.
        is_above = tensors.elementwise("greater", [levels, low], dtype="bool")
        levels = tensors.elementwise("where", [is_above, levels, low], dtype="float32")
        levels = tensors.elementwise("minimum", [levels, high])
        return tensors.astype(levels, dtype)

    def _dequantize(
        self, shape: Dims, dtype: str, attrs: Attrs, x: Tensor, *pair: Tensor
    ) -> Tensor:
        tensors = self.tensors
        scale, zero = self._pair(shape, attrs, pair)
        levels = tensors.elementwise("subtract", [tensors.astype(x, "float32"), zero])
        return tensors.astype(tensors.elementwise("multiply", [levels, scale]), dtype)

    def _pair(self, shape: Dims, attrs: Attrs, pair: tuple[Tensor, ...]) -> list[Tensor]:
        """Returns a scale and a zero point in float32, along their axis."""
        after = (1,) * (len(shape) - 1 - int(attrs.axis) % len(shape)) if shape else ()
        spread = (
            self.tensors.reshape(x, () if x.shape in ((), (1,)) else x.shape + after) for x in pair
        )
        return [self.tensors.astype(x, "float32") for x in spread]

    def _matmul(self, shape: Dims, dtype: str, _attrs: Attrs, x: Tensor, w: Tensor) -> Tensor:
        return product(self.tensors, shape, dtype, x, w)


def _is_whole(function: tirx.PrimFunc) -> bool:
    """Whether the function runs without TVM's runtime."""
    return isinstance(function, tirx.PrimFunc) and "call_packed" not in function.script()


def _axes(attrs: Attrs, x: Tensor) -> list[int]:
    rank = len(x.shape)
    return [*range(rank)] if attrs.axis is None else [int(n) % rank for n in attrs.axis]


def _cumsum(builder: relax.BlockBuilder, call: Value) -> Value:
    attrs = call.attrs
    dtype = arithmetic_of(dtype_of(call))
    if dtype == "bool":
        raise ValueError("its running sum is of the type bool, expected a number")
    return builder.call_te(topi.cumsum, call.args[0], attrs.axis, dtype, bool(attrs.exclusive))
