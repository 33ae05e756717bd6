"""An element of any node of a group, as an expression."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels.model.nodes import REDUCTIONS, Extent, Group, Node, arithmetic_of
from tvm_attn.kernels.model.operations import OPERATIONS, maximum, minimum, vectorizes
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS, Element
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Status
from tvm_attn.parameters import COMMON_PARAMETERS

# An index holds expressions and integers. None stands for a column that is still to come.
Index = Sequence[Expr]
_PARTIAL_SUMS = 32
_COMBINE = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


def kernel(group: Group, body: Callable[[Values], None]) -> tirx.PrimFunc:
    pointers = [*(node.attrs[0] for node in group.nodes if node.op == "input"), "out"]
    own = [*((x, "pointer") for x in pointers), *((x, "int64") for x in group.sizes)]
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"global_symbol": "main", "tirx.noalias": True})
        declared = {
            name: T.arg(name, T.handle() if kind == "pointer" else tirx.Var(name, kind))
            for name, kind in (*COMMON_PARAMETERS, *own)
        }
        with ir.stage(ir.CALL):
            body(Values(group, ir.Arguments(**declared)))
    return builder.get()


def _element(dtype: str) -> Element:
    return ELEMENTS[dtype] if "float" in dtype or dtype == "bool" else Element(dtype, dtype)


class Values:
    """Each element is computed once, in the outermost loop that knows its index."""

    def __init__(self, group: Group, args: ir.Arguments) -> None:
        self.nodes = group.nodes
        self.args = args
        self.status = Status(args)
        self.last = len(group.nodes) - 1
        self._out = ir.memory(args.out, _element(group.nodes[-1].dtype).storage)
        self._memory = {
            n: ir.memory(getattr(args, node.attrs[0]), _element(node.dtype).storage)
            for n, node in enumerate(group.nodes)
            if node.op == "input"
        }
        self._after_product: set[int] = set()
        for n, node in enumerate(group.nodes):
            if node.op == "product" or self._after_product.intersection(node.inputs):
                self._after_product.add(n)
        is_vectorized = all(vectorizes(node.op, node.dtype) for node in group.nodes)
        self._columns = ir.row if is_vectorized else functools.partial(ir.loop, "column")
        self._known: dict[Hashable, Expr] = {}

    def size(self, extent: Extent) -> Expr:
        return getattr(self.args, extent) if isinstance(extent, str) else extent

    def count(self, extents: Sequence[Extent]) -> Expr:
        return ir.index(math.prod(map(self.size, extents)))

    def unflatten(self, number: Expr, extents: Sequence[Extent]) -> list[Expr]:
        index: list[Expr] = []
        for n, extent in reversed([*enumerate(extents)]):
            if extent == 1 or all(x == 1 for x in extents[:n]):
                index.insert(0, 0 if extent == 1 else number)
            else:
                index.insert(0, let("place", ir.remainder(number, self.size(extent))))
                number = let("outer", ir.quotient(number, self.size(extent)))
        return index

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Enclose the body of a loop, whose values are gone after it."""
        outer = dict(self._known)
        yield
        self._known = outer

    @contextmanager
    def along(
        self, place: int, lead: Index, width: Expr, start: Expr = 0
    ) -> Iterator[tuple[Expr, Index]]:
        """Emit a vectorised loop over part of a node's row, and yield its counter and index."""
        with self.scope():
            self._prepare(place, [*lead, None], set())
            with self._columns(width) as n:
                yield n, [*lead, start + n]

    def remember(self, place: int, index: Index, value: Expr) -> Expr:
        index = self._settled(place, index)
        # The index is kept too, so that no other object can take the ids in the key.
        self._known[place, *map(_identity, index)] = (value, index)
        return value

    def at(self, place: int, index: Index) -> Expr:
        index = self._settled(place, index)
        if known := self._known.get((place, *map(_identity, index))):
            return known[0]
        value = self._compute(place, self.nodes[place], index)
        # A float constant is hidden too, or TVM would take any product with 0 for 0, even NaN's.
        is_plain = isinstance(value, tirx.Var | tirx.IntImm)
        return self.remember(place, index, value if is_plain else ir.opaque("value", value))

    def load(self, place: int, index: Index) -> Expr:
        """Returns an input's element, and emits no `let`."""
        node = self.nodes[place]
        stored = self._memory[place][self._offset(node, index)]
        if node.dtype == "bool":
            return tirx.NE(stored, like(stored, 0))
        return _element(node.dtype).widen(stored)

    def store(self, index: Index, value: Expr) -> None:
        node = self.nodes[-1]
        assign(self._out[self._offset(node, index)], _element(node.dtype).narrow(value))

    def _offset(self, node: Node, index: Index) -> Expr:
        offset = ir.index(0)
        for extent, place in zip(node.shape, index, strict=True):
            offset = offset * self.size(extent) + place
        return offset

    def _settled(self, place: int, index: Index) -> Index:
        return [
            0 if size == 1 else x for x, size in zip(index, self.nodes[place].shape, strict=True)
        ]

    def _prepare(self, place: int, index: Index, seen: set[Hashable]) -> None:
        """Compute whatever is the same for the whole row."""
        node = self.nodes[place]
        index = self._settled(place, index)
        if (key := (place, *map(_identity, index))) in seen or node.op == "product":
            return
        seen.add(key)
        if not any(x is None for x in index) and place not in self._after_product:
            self.at(place, index)
        elif node.op == "view":
            self._prepare(node.inputs[0], self._viewed(node, index), seen)
        else:
            # A gather reads its first input at other indices.
            sources = node.inputs[1:] if node.op == "gather" else node.inputs
            for source in sources:
                self._prepare(source, index, seen)

    def _viewed(self, node: Node, index: Index) -> Index:
        def moved(axis: int | None, start: Extent, stride: Extent) -> Expr:
            if axis is None:
                return self.size(start)
            if index[axis] is None or (start, stride) == (0, 1):
                return index[axis]
            key = ("moved", _identity(index[axis]), start, stride)
            value = self.size(start) + index[axis] * self.size(stride)
            return self._known.setdefault(key, (value, index))[0]

        return [moved(*axis) for axis in node.attrs]

    def _compute(self, place: int, node: Node, index: Index) -> Expr:
        real = arithmetic_of(node.dtype)
        match node.op:
            case "input":
                return self.load(place, index)
            case "number":
                return tirx.const(node.attrs[0], real)
            case "arange":
                return ir.index(self.size(node.attrs[0]) + index[0] * self.size(node.attrs[1]))
            case "sizes":
                value = ir.index(0)
                for n, extent in enumerate(node.attrs):
                    chosen = ir.index(self.size(extent))
                    value = tirx.Select(ir.index(index[0]).equal(n), chosen, value)
                return value
            case "view":
                return self.at(node.inputs[0], self._viewed(node, index))
            case "gather":
                given = (self.at(x, index) for x in node.inputs[1:])
                found = [next(given) if axis is None else index[axis] for axis in node.attrs]
                return self.at(node.inputs[0], found)
            case op if op in REDUCTIONS:
                return self._reduced(node, index[:-1])
        operands = [self.at(x, index) for x in node.inputs]
        if node.op == "astype":
            return _converted(operands[0], node.dtype)
        if node.op == "divisor":
            self.status.refuse(operands[0].equal(like(operands[0], 0)))
            return operands[0]
        if node.op == "index":
            size = ir.index(self.size(node.attrs[0]))
            given = operands[0].astype("int64")
            self.status.refuse_outside(given, -size, size - 1)
            return tirx.Select(given < 0, given + size, given)
        return OPERATIONS[node.op](*operands)

    def _reduced(self, node: Node, lead: Index) -> Expr:
        (source,) = node.inputs
        real = arithmetic_of(node.dtype)
        combine = _COMBINE[node.op]
        width = ir.index(self.size(self.nodes[source].shape[-1]))
        self._prepare(source, [*lead, None], set())
        parts = ir.allocate("parts", (_PARTIAL_SUMS,), real, "local")
        with ir.row(_PARTIAL_SUMS) as n:
            assign(parts[n], _neutral(node.op, real))
        whole = let("whole", ir.quotient(width, _PARTIAL_SUMS))
        with ir.loop("part", whole) as p, self.scope(), self._columns(_PARTIAL_SUMS) as n:
            assign(parts[n], combine(parts[n], self.at(source, [*lead, p * _PARTIAL_SUMS + n])))
        for half in (_PARTIAL_SUMS >> n for n in range(1, _PARTIAL_SUMS.bit_length())):
            with ir.row(half) as n:
                assign(parts[n], combine(parts[n], parts[n + half]))
        total = ir.variable("total", real)
        assign(total, parts[ir.index(0)])
        with ir.loop("rest", width - whole * _PARTIAL_SUMS) as n, self.scope():
            assign(total, combine(total, self.at(source, [*lead, whole * _PARTIAL_SUMS + n])))
        return total


def _identity(place: Expr) -> Hashable:
    return place if place is None or isinstance(place, int) else ("object", id(place))


def _neutral(op: str, dtype: str) -> Expr:
    if op in ("sum", "prod"):
        return tirx.const(int(op == "prod"), dtype)
    if "float" in dtype:
        return tirx.const(math.inf if op == "min" else -math.inf, dtype)
    return (tirx.max_value if op == "min" else tirx.min_value)(dtype)


def _converted(value: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.Not(value.equal(like(value, 0)))
    if dtype == arithmetic_of(dtype):
        return value.astype(dtype)
    element = _element(dtype)
    return element.widen(let("narrow", element.narrow(let("wide", value.astype("float32")))))
