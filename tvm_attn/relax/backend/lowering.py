"""Lowers each Relax operator by an expansion or a rule, or else by TVM's own definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import tvm
from tvm import relax, tirx, topi

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions import EXPANSIONS
from tvm_attn.relax.backend.plan import Word
from tvm_attn.relax.backend.rules import RULES
from tvm_attn.relax.backend.tensors import Dims, Tensor, Tensors
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import (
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
        if name not in RULES:
            return self._legalized(call)
        shape = self.dims(var)
        return RULES[name](tensors, shape, dtype_of(var), call.attrs, *map(self.of, call.args))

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


def _is_whole(function: tirx.PrimFunc) -> bool:
    """Whether the function runs without TVM's runtime."""
    return isinstance(function, tirx.PrimFunc) and "call_packed" not in function.script()


def _cumsum(builder: relax.BlockBuilder, call: Value) -> Value:
    attrs = call.attrs
    dtype = arithmetic_of(dtype_of(call))
    if dtype == "bool":
        raise ValueError("its running sum is of the type bool, expected a number")
    return builder.call_te(topi.cumsum, call.args[0], attrs.axis, dtype, bool(attrs.exclusive))
