"""Turns the constants and sizes of an ONNX graph into Relax values, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from tvm_attn.onnx.frontend.files import LARGEST_SMALL
from tvm_attn.relax import builder, graph, sizes
from tvm_attn.relax.backend.model import DTYPES
from tvm_attn.relax.graph import Value, as_shape, shape_of
from tvm_attn.relax.sizes import Shape, Size

# A name in the ONNX graph stands for a Relax value, a constant array, or an array of objects that
# are sizes.
Operand = Any


def sizes_array(values: Sequence[Size], shape: Sequence[int]) -> np.ndarray:
    values = [sizes.simplify(x) for x in values]
    if all(isinstance(x, int) for x in values):
        return np.array(values, np.int64).reshape(shape)
    array = np.empty(len(values), object)
    for n, value in enumerate(values):
        array[n] = value
    return array.reshape(shape)


def shape(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, np.ndarray) else shape_of(operand)


class Builder(builder.Builder):
    def __init__(self) -> None:
        super().__init__()
        self.read_from: dict[Size, tuple[Value, int]] = {}  # symbols that are a vector's elements
        # If this is set, a large array becomes a free variable in it, since TVM copies a constant.
        self.weights: dict[Value, np.ndarray] | None = None
        self.keeps_cache = False  # A present cache is then its past with the new tokens at the end.
        self._constants: dict[int, tuple[np.ndarray, Value]] = {}

    def tensor(self, operand: Operand) -> Value:
        if not isinstance(operand, np.ndarray):
            return operand
        if operand.dtype == object:
            vector = self.emit(relax.op.shape_to_tensor(as_shape(operand.reshape(-1).tolist())))
            return self.reshape(vector, operand.shape)
        if operand.dtype.name not in DTYPES:
            raise ValueError(f"the type {operand.dtype} is not supported")
        if id(operand) not in self._constants:
            self._constants[id(operand)] = operand, self._constant(operand)
        return self._constants[id(operand)][1]

    def _constant(self, array: np.ndarray) -> Value:
        if self.weights is None or array.size <= LARGEST_SMALL:
            return graph.constant(array)
        weight = relax.Var("weight", relax.TensorType(as_shape(array.shape), array.dtype.name))
        self.weights[weight] = array
        return weight

    def sizes(self, operand: Operand) -> list[Size]:
        """Returns the elements of a small integer tensor, as symbols if only a run knows them."""
        if isinstance(operand, np.ndarray):
            return list(operand.reshape(-1).tolist())
        count = sizes.product(shape_of(operand))
        if not isinstance(count, int):
            raise ValueError("an input that gives sizes or axes has no fixed length")
        vector = self.reshape(self.astype(operand, "int64"), [count])
        symbols = [sizes.symbol(f"{sizes.SIGNED}{vector.name}") for _ in range(count)]
        self.blocks.match_cast(relax.op.tensor_to_shape(vector), relax.ShapeType(symbols))
        self.read_from |= {symbol: (vector, n) for n, symbol in enumerate(symbols)}
        return symbols
