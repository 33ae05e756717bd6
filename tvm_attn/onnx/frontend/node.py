"""One ONNX node, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tvm_attn.onnx.frontend.builder import Builder, Operand
from tvm_attn.relax.graph import Value
from tvm_attn.relax.sizes import Size

# A converter returns an operand, or a list with one for each output.
Converter = Callable[["Node", Builder], Any]
# The key is the node's type, after its domain and a dot if it has one.
CONVERTERS: dict[str, Converter] = {}
MICROSOFT = "com.microsoft."
_REQUIRED: Any = object()


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


@dataclass
class Node:
    """A node with its inputs. An attribute that no converter reads is an error."""

    proto: onnx.NodeProto
    opset: int
    inputs: list[Operand | None]
    attributes: dict[str, Any]
    builder: Builder
    inline: Callable[[onnx.GraphProto, list[Operand]], list[Operand]]  # converts a subgraph
    unread: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.unread = set(self.attributes)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if name not in self.attributes and default is _REQUIRED:
            raise ValueError(f"the attribute {name} is missing")
        return self.attributes.get(name, default)

    def choice(self, name: str, *allowed: Any) -> Any:
        """Returns an attribute that has to be one of `allowed`, whose first is its default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            expected = " or ".join(map(repr, allowed))
            raise ValueError(f"the attribute {name}={value!r} is not supported, only {expected}")
        return value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def wants(self, place: int) -> bool:
        return place < len(self.proto.output) and bool(self.proto.output[place])

    def refuse_inputs_from(self, place: int) -> None:
        for n in range(place, len(self.inputs)):
            if self.has(n):
                raise ValueError(f"its input {n}, {self.proto.input[n]!r}, is not supported")

    def tensor(self, place: int) -> Value:
        if not self.has(place):
            raise ValueError(f"its input {place} is missing")
        return self.builder.tensor(self.inputs[place])

    def optional(self, place: int) -> Value | None:
        return self.tensor(place) if self.has(place) else None

    def tensors(self) -> list[Value]:
        return [self.tensor(n) for n in range(len(self.inputs))]

    def sizes(self, place: int, attribute: str = "") -> list[Size] | None:
        """Reads sizes from an input, or from the attribute that older opsets have instead."""
        if self.has(place):
            return self.builder.sizes(self.inputs[place])
        return self.attribute(attribute, None) if attribute else None

    def constants(self, place: int, attribute: str = "") -> list[Any] | None:
        given = self.inputs[place] if self.has(place) else np.empty(0)
        if not isinstance(given, np.ndarray) or given.dtype == object:
            raise ValueError(f"its input {self.proto.input[place]!r} has to be a constant")
        return self.sizes(place, attribute)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} is outside a tensor with {rank}")
    return axis % rank
