"""Writes the Relax bindings around a fused attention back as ONNX nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from numpy.typing import ArrayLike
from onnx import helper
from tvm import relax, tirx

from tvm_attn.onnx.frontend.files import element_type
from tvm_attn.onnx.frontend.importer import Importer
from tvm_attn.onnx.ort import shortcuts
from tvm_attn.onnx.ort.attributes import DOMAIN, JOIN, PLAIN, describe
from tvm_attn.relax import sizes, views
from tvm_attn.relax.graph import Unfusable, Value, dtype_of, op_name, operands, shape_of
from tvm_attn.relax.site import Site
from tvm_attn.spec import FLOAT_DTYPES

_DIRECT = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "less": "Less",
    "equal": "Equal",
    "logical_and": "And",
    "logical_not": "Not",
    "where": "Where",
    "tanh": "Tanh",
    "matmul": "MatMul",
    "dequantize": "DequantizeLinear",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less_equal": "LessOrEqual",
    "logical_or": "Or",
    "negative": "Neg",
    "abs": "Abs",
    "minimum": "Min",
}
_SIZE_NODES = {tirx.Add: "Add", tirx.Sub: "Sub", tirx.Mul: "Mul", tirx.FloorDiv: "Div"}
# The first opset that has each of these in the form that is written here.
_SINCE = {"Slice": 10, "Equal": 11, "Max": 8, "GatherND": 12}


def info_of(importer: Importer, name: str, value: Value) -> onnx.ValueInfoProto:
    declared = {symbol: name for name, symbol in importer.symbols.items()}
    shape = [x if isinstance(x, int) else declared.get(x) for x in shape_of(value)]
    return helper.make_tensor_value_info(name, element_type(dtype_of(value)), shape)


def _joins_caches(result: Value, parts: Sequence[Value], axis: int) -> bool:
    is_float = dtype_of(result) in FLOAT_DTYPES
    return is_float and len(parts) == 2 and (len(shape_of(result)), axis) == (4, 2)


def _constant_target(old: sizes.Shape, new: sizes.Shape) -> list[int] | None:
    """Returns a `Reshape`'s sizes if no node has to work them out. In them, 0 keeps a size."""
    target = []
    for n, size in enumerate(new):
        if n < len(old) and not isinstance(size, int) and sizes.same(size, old[n]):
            target.append(0)
        elif isinstance(size, int) and size:
            target.append(size)
        else:
            return None
    return target


def _added_axes(old: sizes.Shape, new: sizes.Shape) -> list[int]:
    """Returns the axes of size 1 that a reshape adds, if it does nothing else."""
    added = [n for n, size in enumerate(new) if sizes.equals(size, 1)]
    kept = [size for n, size in enumerate(new) if n not in added]
    return added if sizes.same_shape(old, kept) else []


class Exporter:
    """Writes Relax values as ONNX nodes.

    `values` defines the variables, and `names` has those that the graph still computes.
    """

    def __init__(
        self,
        importer: Importer,
        values: Mapping[Value, Value],
        names: Mapping[Value, str],
        fresh: Iterator[str],
        site: Site | None = None,
    ) -> None:
        self.importer = importer
        self.values = values
        self.names = names
        self.fresh = fresh
        self.opset = importer.opsets.get("", 0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.infos: list[onnx.ValueInfoProto] = []
        self.site = site
        self.call: onnx.NodeProto | None = None  # the node of that site
        self._written: dict[Value, str] = {}
        self._given: set[str] = set()
        self._nearby: list[Value] = []

    def give(self, value: Value, name: str) -> None:
        self._collect_nearby(value, set())
        own = self._tensor(value)
        if own in self._given or all(own not in x.output for x in self.nodes):
            self.nodes.append(helper.make_node("Identity", [own], [name]))
            return
        # An `Identity` would copy a present cache, which the attention reads too.
        self._given.add(name)
        self._written = {x: name if old == own else old for x, old in self._written.items()}
        for names in (x for node in self.nodes for x in (node.input, node.output)):
            names[:] = [name if x == own else x for x in names]
        for info in (x for x in self.infos if x.name == own):
            info.name = name

    def give_sizes(self, dims: Sequence[sizes.Size], name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [self._sizes(dims)], [name]))

    def _collect_nearby(self, value: Value, seen: set[Value]) -> None:
        """Notes the tensors that the attention takes anyway, to read sizes from."""
        if value not in seen:
            seen.add(value)
            if value in self.names:
                self._nearby.append(value)
            for operand in () if value in self.names else operands(self.values.get(value)):
                self._collect_nearby(operand, seen)

    def _node(self, kind: str, *inputs: str, **attributes: object) -> str:
        if not onnx.defs.has(kind, self.opset) or self.opset < _SINCE.get(kind, 0):
            raise Unfusable(f"it needs {kind}, for which opset {self.opset} is too old")
        self.nodes.append(helper.make_node(kind, inputs, [name := next(self.fresh)], **attributes))
        return name

    def _constant(self, array: ArrayLike, dtype: str | None = None) -> str:
        self.weights.append(
            onnx.numpy_helper.from_array(np.asarray(array, dtype), next(self.fresh))
        )
        return str(self.weights[-1].name)

    def _tensor(self, value: Value) -> str:
        if value in self.names:
            return self.names[value]
        if value not in self._written:
            is_constant = isinstance(value, tvm.ir.GenericConst)
            name = self._constant(value.value.numpy()) if is_constant else self._call(value)
            self._written[value] = name
        return self._written[value]

    def _call(self, var: Value) -> str:
        call: Any = self.values.get(var)
        if not (name := op_name(call)):
            raise Unfusable("one of its operands cannot be written as ONNX")
        args, attrs = call.args, call.attrs
        if name in ("less_equal", "greater_equal") and self.opset < 12:
            kinds = (_DIRECT[name.removesuffix("_equal")], "Equal")
            pair = [*map(self._tensor, args)]
            return self._node("Or", *(self._node(kind, *pair) for kind in kinds))
        if name in _DIRECT:
            return self._node(_DIRECT[name], *map(self._tensor, args))
        if name == "call_dps_packed":
            return self._attention(var, args[1].fields)
        if name == "concat" and _joins_caches(var, args[0].fields, int(attrs.axis)):
            return self._join(var, args[0].fields)
        if name == "concat":
            return self._node("Concat", *map(self._tensor, args[0].fields), axis=int(attrs.axis))
        if name == "shape_to_tensor":
            return self._sizes(args[0].values)
        if name == "arange":
            scalars = (
                self._node("Reshape", self._size(x), self._constant([], "int64")) for x in args
            )
            return self._node("Range", *scalars)
        if not isinstance(args[0].ty, relax.TensorType):
            raise Unfusable(f"{name} cannot be written as ONNX")
        x = self._tensor(args[0])
        rank = len(shape_of(args[0]))
        match name:
            case "astype":
                return self._node("Cast", x, to=element_type(dtype_of(var)))
            case "permute_dims":
                return self._node("Transpose", x, perm=views.permutation(attrs, rank))
            case "reshape" if target := _constant_target(shape_of(args[0]), shape_of(var)):
                return self._node("Reshape", x, self._sizes(target))
            case "reshape" if added := _added_axes(shape_of(args[0]), shape_of(var)):
                # This reads no sizes, so ONNX Runtime finds that the layers share their mask.
                if self.opset < 13:
                    return self._node("Unsqueeze", x, axes=added)
                return self._node("Unsqueeze", x, self._sizes(added))
            case "reshape":
                exact = {"allowzero": 1} if self.opset >= 14 else {}
                return self._node("Reshape", x, self._sizes(shape_of(var)), **exact)
            case "broadcast_to":
                return self._node("Expand", x, self._sizes(shape_of(var)))
            case "strided_slice":
                return self._node("Slice", x, *(self._sizes(args[n].fields) for n in (2, 3, 1, 4)))
            case "take":
                return self._node("Gather", x, self._tensor(args[1]), axis=int(attrs.axis))
            case "gather_nd":
                return self._node(
                    "GatherND", x, self._tensor(args[1]), batch_dims=int(attrs.batch_dims)
                )
            case "nn.softmax" if int(attrs.axis) % rank == rank - 1:
                return self._node("Softmax", x, axis=rank - 1)
            case "max" if self.opset >= 18:
                return self._node(
                    "ReduceMax", x, self._sizes(attrs.axis), keepdims=int(attrs.keepdims)
                )
            case "max":
                axes = [int(axis) % rank for axis in attrs.axis]
                return self._node("ReduceMax", x, axes=axes, keepdims=int(attrs.keepdims))
        raise Unfusable(f"{name} cannot be written as ONNX")

    def _attention(self, var: Value, operands: Sequence[Value]) -> str:
        assert self.site
        widths = self.site.dims[0], *self.site.dims
        found = [
            shortcuts.columns_of(x, self.values, n) for x, n in zip(operands, widths, strict=False)
        ]
        name = self._custom(PLAIN, var, [*(x.source for x in found), *operands[3:]])
        self.call = self.nodes[-1]
        self.call.attribute.extend(describe(self.site, [n for x in found for n in x[1:]]))
        return name

    def _join(self, var: Value, parts: Sequence[Value]) -> str:
        past, new = (x if x in self.names else shortcuts.joined(x, self.values) for x in parts)
        new = new if new in self.names else shortcuts.before_heads(new, self.values)
        return self._custom(JOIN, var, [past, new])

    def _custom(self, kind: str, var: Value, operands: Sequence[Value]) -> str:
        inputs = [*map(self._tensor, operands)]
        name = next(self.fresh)
        self.nodes.append(helper.make_node(kind, inputs, [name], domain=DOMAIN))
        # With its shape, ONNX Runtime goes on fusing what follows.
        self.infos.append(info_of(self.importer, name, var))
        return name

    def _sizes(self, dims: Sequence[sizes.Size]) -> str:
        dims = [sizes.simplify(x) for x in dims]
        if all(isinstance(x, int) for x in dims):
            return self._constant(dims, "int64")
        return self._node("Concat", *map(self._size, dims), axis=0)

    def _size(self, size: sizes.Size) -> str:
        """Writes a size as a vector of one element."""
        if isinstance(size := sizes.simplify(size), int):
            return self._constant([size], "int64")
        near = (
            (self.names[x], n)
            for x in self._nearby
            for n, own in enumerate(shape_of(x))
            if sizes.same(own, size)
        )
        far = [self.importer.read_from[size]] if size in self.importer.read_from else []
        if source := next(itertools.chain(near, far), None):
            name, axis = source
            return self._node("Gather", self._node("Shape", name), self._constant([axis], "int64"))
        if size in self.importer.builder.read_from:
            vector, place = self.importer.builder.read_from[size]
            return self._node("Gather", self._tensor(vector), self._constant([place], "int64"))
        if type(size) in _SIZE_NODES and (
            not isinstance(size, tirx.FloorDiv) or sizes.at_most(0, size.a)
        ):
            return self._node(_SIZE_NODES[type(size)], self._size(size.a), self._size(size.b))
        if isinstance(size, tirx.Min | tirx.Max):
            a, b = self._size(size.a), self._size(size.b)
            return self._node(
                "Where",
                self._node("Less", a, b),
                *((a, b) if isinstance(size, tirx.Min) else (b, a)),
            )
        raise Unfusable(f"the size {size} cannot be written as ONNX")
