"""Rebuilds a module's `main` as the back end takes it: one block, in which shapes are known."""

from __future__ import annotations

from contextlib import ExitStack

from tvm import relax

from tvm_attn.relax import sizes
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Binding, Unfusable, Value, op_name, shape_of

_BROADCASTING = """
    add subtract multiply divide floor_divide mod floor_mod power maximum minimum atan2 log_add_exp
    equal not_equal less less_equal greater greater_equal where logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor left_shift right_shift
"""


class Preparation:
    """`function` returns a flat tuple, and `labels` has each variable's old name and operator."""

    def __init__(self, main: Value) -> None:
        self.b = Builder()
        self.labels: dict[Value, str] = {}
        self._new: dict[Value, Value] = {}
        # For a matrix whose rows are a tensor's leading axes, this is the same with those axes.
        self._unflattened: dict[Value, Value] = {}
        blocks = self.b.blocks
        with blocks.function("main", list(main.params)), ExitStack() as end:
            results: list[Value] = []
            # The function is closed after an error too, or TVM would warn of its open block.
            end.callback(lambda: blocks.emit_func_output(relax.Tuple(results)))
            for binding in (x for block in main.body.blocks for x in block.bindings):
                self._add(binding)
            results += self._flat(self._renamed(main.body.body))
        self.function = blocks.get()["main"]
        label = "the result"
        for binding in reversed([x for one in self.function.body.blocks for x in one.bindings]):
            label = self.labels.setdefault(binding.var, label)

    def _add(self, binding: Binding) -> None:
        value = self._renamed(binding.value)
        name = op_name(value)
        if isinstance(binding, relax.MatchCast):
            var = self.b.blocks.match_cast(value, binding.ty)
        elif name:
            var = self._call(name, value)
        else:
            is_plain = isinstance(value, relax.Var | relax.Tuple | relax.ShapeExpr)
            var = value if is_plain else self.b.emit(value)
        self._new[binding.var] = var
        if isinstance(var, relax.Var):
            kind = name or type(value).__name__
            self.labels.setdefault(var, f"{binding.var.name} ({kind})")

    def _renamed(self, expr: Value) -> Value:
        if isinstance(expr, relax.Tuple):
            return self.b.blocks.normalize(relax.Tuple([*map(self._renamed, expr.fields)]))
        if isinstance(expr, relax.TupleGetItem):
            whole = self._renamed(expr.tuple_value)
            is_listed = isinstance(whole, relax.Tuple)
            return whole.fields[expr.index] if is_listed else relax.TupleGetItem(whole, expr.index)
        if op_name(expr):
            return relax.Call(expr.op, [*map(self._renamed, expr.args)], expr.attrs, expr.ty_args)
        return self._new.get(expr, expr) if isinstance(expr, relax.Var) else expr

    def _call(self, name: str, call: Value) -> Value:
        """Relax loses a shape where it cannot prove two sizes equal. A run checks them here."""
        b = self.b
        try:
            args = list(call.args)
            if name == "concat":
                return b.concat(b.fields(args[0]), int(call.attrs.axis))
            if name == "reshape":
                return self._reshape(call)
            if name in _BROADCASTING.split() and all(map(_is_tensor, args)):
                args = b.aligned(args)
            elif name == "matmul" and min(len(shape_of(x)) for x in args) > 2:
                args = b.aligned(args, matrix_axes=2)
        except Unfusable:  # The back end will name the operator that lost the shape.
            return b.emit(call)
        result = b.emit(relax.Call(call.op, args, call.attrs, call.ty_args))
        if name in ("matmul", "add") and any(x in self._unflattened for x in args):
            self._keep_unflattened(name, call, result)
        return result

    def _reshape(self, call: Value) -> Value:
        """PyTorch flattens the rows around a linear layer, which would end its fused kernel."""
        x = self._unflattened.get(call.args[0], call.args[0])
        dims = shape_of(self.b.blocks.normalize(call))
        result = self.b.reshape(x, dims)
        if len(dims) == 2 < len(shape_of(x)) and sizes.same(dims[1], shape_of(x)[-1]):
            self._unflattened[result] = x
        return result

    def _keep_unflattened(self, name: str, call: Value, result: Value) -> None:
        left, right = call.args
        if name == "matmul":
            fits = left in self._unflattened and len(shape_of(right)) == 2
            args = [self._unflattened.get(left), right]
        else:
            fits = min(len(shape_of(left)), len(shape_of(right))) < 2
            args = [self._unflattened.get(x, x) for x in (left, right)]
        if fits:
            self._unflattened[result] = self.b.emit(relax.Call(call.op, args, call.attrs))

    def _flat(self, value: Value) -> list[Value]:
        if isinstance(value.ty, relax.TupleType):
            return [x for field in self.b.fields(value) for x in self._flat(field)]
        if not _is_tensor(value):
            raise ValueError(f"main returns a {value.ty}, expected only tensors")
        return [value]


def _is_tensor(value: Value) -> bool:
    return isinstance(value.ty, relax.TensorType)
