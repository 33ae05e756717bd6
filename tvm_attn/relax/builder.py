"""Emits Relax operators, and keeps every shape known."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax, tirx

from tvm_attn.relax import graph, sizes
from tvm_attn.relax.graph import Value, as_shape, dtype_of, shape_of
from tvm_attn.relax.sizes import Size

NO_BOUND = 2**31 - 1  # Exporters write this, or the largest int64, for "to the end".


class Builder:
    def __init__(self) -> None:
        self.blocks = relax.BlockBuilder()
        self.emit: Callable[[Value], Value] = self.blocks.emit

    def size_tensor(self, size: Size) -> Value:
        """Returns the size as a vector of one element."""
        if isinstance(size := sizes.simplify(size), int):
            return graph.constant([size], "int64")
        return self.emit(relax.op.shape_to_tensor(as_shape([size])))

    def apply(self, name: str, *operands: Value | float) -> Value:
        """Emits an elementwise operator. A number takes the dtype of the last tensor."""
        dtype = dtype_of([x for x in operands if not isinstance(x, int | float)][-1])
        tensors = [graph.constant(x, dtype) if isinstance(x, int | float) else x for x in operands]
        return self.emit(getattr(relax.op, name)(*self.aligned(tensors)))

    def aligned(self, tensors: Sequence[Value], matrix_axes: int = 0) -> list[Value]:
        """Broadcasts tensors to common sizes, since Relax loses a shape whose sizes may differ.

        The tensor with the most axes above 1 sets each size. The others have to have it too, or 1.
        """
        shapes = [shape_of(x) for x in tensors]
        leads = [x[: len(x) - matrix_axes][::-1] for x in shapes]
        fullest = sorted(leads, key=lambda lead: -sum(not sizes.equals(x, 1) for x in lead))
        result = []
        for tensor, whole, lead in zip(tensors, shapes, leads, strict=True):
            wanted = [
                size if sizes.equals(size, 1) else _leading([x[n] for x in fullest if n < len(x)])
                for n, size in enumerate(lead)
            ]
            result.append(self.broadcast(tensor, [*wanted[::-1], *whole[len(lead) :]]))
        return result

    def broadcast(self, x: Value, dims: Sequence[Size]) -> Value:
        if sizes.same_shape(shape_of(x), dims):
            return x
        return self.emit(relax.op.broadcast_to(x, as_shape(dims)))

    def matmul(self, a: Value, b: Value) -> Value:
        if min(len(shape_of(a)), len(shape_of(b))) > 2:
            a, b = self.aligned([a, b], matrix_axes=2)
        return self.emit(relax.op.matmul(a, b))

    def reshape(self, x: Value, dims: Sequence[Size]) -> Value:
        return x if sizes.same_shape(shape_of(x), dims) else self.emit(graph.reshape(x, dims))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        dims = list(shape_of(x))
        for axis in sorted(axes):
            dims.insert(axis, 1)
        return self.reshape(x, dims)

    def permute(self, x: Value, *order: int) -> Value:
        return x if order == tuple(sorted(order)) else self.emit(relax.op.permute_dims(x, order))

    def astype(self, x: Value, dtype: str) -> Value:
        return x if dtype_of(x) == dtype else self.emit(relax.op.astype(x, dtype))

    def full(self, dims: Sequence[Size], value: float, dtype: str) -> Value:
        return self.broadcast(graph.constant(value, dtype), dims)

    def arange(self, count: Size) -> Value:
        return self.emit(relax.op.arange(0, sizes.expression(count), 1, "int64"))

    def cut(self, x: Value, axis: int, start: Size, stop: Size, stride: int = 1) -> Value:
        """Slices an axis, where `0 <= start <= stop <= size`."""
        axis %= len(dims := shape_of(x))
        if stride == 1 and sizes.equals(start, 0) and sizes.same(stop, dims[axis]):
            return x
        bounds = ([sizes.expression(n)] for n in (start, stop, stride))
        return self.emit(relax.op.strided_slice(x, [axis], *bounds, assume_inbound=True))

    def slice(self, x: Value, axis: int, start: Size, stop: Size, step: int) -> Value:
        """Slices an axis as Python does."""
        size = shape_of(x)[axis]
        if step == 0:
            raise ValueError("a step is 0")
        if step > 0:
            start, stop = (_clamped(n, size, 0, size) for n in (start, stop))
            return self.cut(x, axis, start, sizes.larger(start, stop), min(step, NO_BOUND))
        start, stop = _clamped(start, size, 0, size - 1), _clamped(stop, size, -1, size - 1)
        count = sizes.larger(sizes.simplify((start - stop - step - 1) // -step), 0)
        places = self.apply("multiply", self.arange(count), step)
        return self.take(x, self.apply("add", places, self.size_tensor(start)), axis)

    def tile(self, x: Value, repeats: Sequence[Size]) -> Value:
        pairs = [*zip(repeats, shape_of(x), strict=True)]
        spaced = self.reshape(x, [n for _, size in pairs for n in (1, size)])
        repeated = self.broadcast(spaced, [n for pair in pairs for n in pair])
        return self.reshape(repeated, [*map(sizes.product, pairs)])

    def fields(self, whole: Value) -> list[Value]:
        if isinstance(whole, relax.Tuple):
            return list(whole.fields)
        return [self.emit(relax.TupleGetItem(whole, n)) for n in range(len(whole.ty.fields))]

    def split(self, x: Value, axis: int, widths: Sequence[Size]) -> list[Value]:
        edges = [sizes.simplify(sum(widths[:n])) for n in range(len(widths) + 1)]
        size = shape_of(x)[axis]
        if isinstance(size, int) and isinstance(edges[-1], int) and size != edges[-1]:
            raise ValueError(f"the parts {list(widths)} do not add up to {size}")
        return [self.cut(x, axis, *edges[n : n + 2]) for n in range(len(widths))]

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        """Joins tensors. Each is reshaped first, so that a run checks the sizes only it knows."""
        shapes = [shape_of(x) for x in pieces]
        axis %= len(shapes[0])
        # A cache's new part comes last, and has the sizes that the rest of the layer uses.
        common = [
            min(x[::-1], key=lambda size: not isinstance(size, int))
            for x in zip(*shapes, strict=True)
        ]
        fitted = [
            self.reshape(
                piece,
                [x if n == axis or isinstance(x, int) else common[n] for n, x in enumerate(dims)],
            )
            for piece, dims in zip(pieces, shapes, strict=True)
        ]
        return fitted[0] if len(fitted) == 1 else self.emit(relax.op.concat(fitted, axis))

    def pad(self, x: Value, axis: int, ends: Sequence[Size], fill: Value) -> Value:
        dims = shape_of(x)
        before, after = (
            []
            if sizes.at_most(n, 0)
            else [self.broadcast(fill, [*dims[:axis], n, *dims[axis + 1 :]])]
            for n in ends
        )
        return self.concat([*before, x, *after], axis)

    def pad_or_crop(self, x: Value, axis: int, ends: Sequence[int], fill: Value) -> Value:
        stop = sizes.simplify(shape_of(x)[axis] + min(ends[1], 0))
        return self.pad(self.cut(x, axis, max(-ends[0], 0), stop), axis, ends, fill)

    def take(self, x: Value, indices: Value, axis: int = 0) -> Value:
        """Gathers along an axis.

        A negative index counts from the end, and a bad one is an error.
        """
        return self.emit(relax.op.take(x, indices, axis % len(shape_of(x))))

    def mean(self, x: Value, axes: Sequence[int]) -> Value:
        return self.emit(relax.op.mean(x, list(axes), keepdims=True))


def _leading(candidates: list[Size]) -> Size:
    """Prefers a constant, and then a size that is not clamped as that of a slice is."""
    wide = [x for x in candidates if not sizes.equals(x, 1)]
    return min(wide, key=lambda x: 0 if isinstance(x, int) else 2 if sizes.is_clamped(x) else 1)


def _clamped(index: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= NO_BOUND:
        return sizes.simplify(high if index > 0 else low)
    if sizes.at_most(index, -1):
        index = index + size
    elif not sizes.at_most(0, index):
        index = tirx.Select(index < 0, index + size, index)
    return sizes.simplify(sizes.smaller(sizes.larger(sizes.simplify(index), low), high))
