"""A model as a graph of the few operations that fused kernels know. Building it checks shapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.relax.backend.plan import Plan, Register, Word

Dims = tuple[Word, ...]
# A view reads each axis of its source along one of its own axes (or None), from a start and with
# a stride.
Axis = tuple[int | None, Word, Word]
FIRST_ENTRY: Axis = (None, 0, 0)


def whole_axis(axis: int | None) -> Axis:
    return axis, 0, 1


@dataclass(eq=False)
class Tensor:
    """The result of an operation that a kernel can fuse, or a tensor that kernels only read.

    The latter is "given", a "constant", an "alias" of another tensor's memory, a call, one
    "result" of a call that fills several, or an input with more rows that are "appended".
    """

    op: str
    dtype: str
    shape: Dims
    inputs: tuple[Tensor, ...] = ()
    attrs: tuple[Any, ...] = ()
    label: str = ""
    content: Any = field(default=None, repr=False)  # a constant's array, or what a call needs

    @property
    def storage(self) -> Tensor:
        return self.inputs[0].storage if self.op == "alias" else self


class Tensors:
    """All of a model's tensors, each after its inputs. Equal ones are made once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.all = list[Tensor]()
        self._made: dict[Hashable, Tensor] = {}

    def make(
        self,
        op: str,
        dtype: str,
        shape: Sequence[Word],
        inputs: Sequence[Tensor] = (),
        attrs: Sequence[Any] = (),
        content: Any = None,
    ) -> Tensor:
        key = op, dtype, tuple(shape), tuple(inputs), repr(attrs), id(content)
        if key not in self._made:
            self.all.append(Tensor(*key[:4], tuple(attrs), self.plan.label, content))
            self._made[key] = self.all[-1]
        return self._made[key]

    def constant(self, array: np.ndarray) -> Tensor:
        dtype = array.dtype.name
        if array.size == 1 and dtype != "uint64":
            return self.number(array.astype(arithmetic_of(dtype)).item(), dtype, array.shape)
        return self.make("constant", dtype, array.shape, content=array)

    def number(self, value: float, dtype: str, shape: Sequence[Word]) -> Tensor:
        return self.make("number", dtype, shape, attrs=(value,))

    def size(self, word: Word) -> Tensor:
        """Returns a size as a scalar."""
        if isinstance(word, int):
            return self.number(word, "int64", ())
        return self.reshape(self.make("sizes", "int64", (1,), (), (word,)), ())

    def view(self, source: Tensor, shape: Sequence[Word], axes: Sequence[Axis]) -> Tensor:
        if source.op == "number":
            return self.number(source.attrs[0], source.dtype, shape)
        axes = [FIRST_ENTRY if size == 1 else x for x, size in zip(axes, source.shape, strict=True)]
        is_whole = all(x in (whole_axis(n), FIRST_ENTRY) for n, x in enumerate(axes))
        if is_whole and tuple(shape) == source.shape:
            return source
        return self.make("view", source.dtype, shape, [source], tuple(axes))

    def permute(self, source: Tensor, order: Sequence[int]) -> Tensor:
        if source.op == "constant":
            return self.constant(source.content.transpose(order))
        axes = [whole_axis(list(order).index(n)) for n in range(len(order))]
        return self.view(source, [source.shape[n] for n in order], axes)

    def broadcast(self, source: Tensor, shape: Sequence[Word], may_stretch: bool = False) -> Tensor:
        """With `may_stretch`, a size that only a run knows may turn out to be 1."""
        plan = self.plan
        added = len(shape) - len(source.shape)
        axes = list[Axis]()
        problem = f"the shape {list(source.shape)} does not broadcast to {list(shape)}"
        for n, size in enumerate(source.shape, added):
            fits = plan.compute("equal", size, shape[n])
            stride = 1
            if size != 1 and fits != 1 and may_stretch and isinstance(size, Register):
                stride = plan.compute("sub", 1, is_one := plan.compute("equal", size, 1))  # type: ignore[assignment]
                fits = plan.compute("max", fits, is_one)
            plan.require(1 if size == 1 else fits, problem)
            axes.append((n, 0, stride))
        return self.view(source, shape, axes)

    def reshape(self, source: Tensor, shape: Sequence[Word]) -> Tensor:
        plan = self.plan
        problem = f"cannot reshape {list(source.shape)} to {list(shape)}"
        if source.op == "constant" and plan.product(shape) == source.content.size:
            return self.constant(source.content.reshape(shape))
        if [x for x in shape if x != 1] == [x for x in source.shape if x != 1]:
            places = (n for n, x in enumerate(shape) if x != 1)
            axes = [whole_axis(None if x == 1 else next(places)) for x in source.shape]
            return self.view(source, shape, axes)
        self.require_sizes(shape)
        plan.require_equal(plan.product(source.shape), plan.product(shape), problem)
        if source.op == "number":
            return self.number(source.attrs[0], source.dtype, shape)
        return self.make("alias", source.dtype, shape, [source.storage])

    def require_sizes(self, shape: Sequence[Word]) -> None:
        for size in shape:
            self.plan.require(self.plan.compute("less", -1, size), f"a shape is {list(shape)}")

    def elementwise(
        self, op: str, inputs: Sequence[Tensor], shape: Dims | None = None, dtype: str = ""
    ) -> Tensor:
        shape = inputs[0].shape if shape is None else shape
        operands = [self.broadcast(x, shape) for x in inputs]
        return self.make(op, dtype or inputs[0].dtype, shape, operands)

    def astype(self, source: Tensor, dtype: str) -> Tensor:
        return (
            source if source.dtype == dtype else self.elementwise("astype", [source], dtype=dtype)
        )

    def reduce(self, op: str, source: Tensor, axes: Sequence[int]) -> Tensor:
        """Reduces these axes, which stay with a size of 1."""
        for axis in sorted(axes, reverse=True):
            order = [n for n in range(len(source.shape)) if n != axis] + [axis]
            moved = self.permute(source, order)
            reduced = self.make(op, source.dtype, (*moved.shape[:-1], 1), [moved])
            source = self.reshape(
                reduced, [1 if n == axis else x for n, x in enumerate(source.shape)]
            )
        return source

    def gather(
        self, source: Tensor, shape: Dims, axes: Sequence[int | None], indices: Sequence[Tensor]
    ) -> Tensor:
        """`indices` broadcast to `shape`, and stand for the axes that are None."""
        limits = [size for size, axis in zip(source.shape, axes, strict=True) if axis is None]
        checked = [
            self.broadcast(self.make("index", "int64", x.shape, [x], (limit,)), shape)
            for x, limit in zip(indices, limits, strict=True)
        ]
        return self.make("gather", source.dtype, shape, [source, *checked], tuple(axes))
