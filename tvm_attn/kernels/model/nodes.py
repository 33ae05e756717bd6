"""What a fused kernel computes. This is its identity, as a spec is an attention kernel's."""

from __future__ import annotations

from typing import Any, NamedTuple

Extent = int | str  # A string names a parameter of the kernel.

REDUCTIONS = ("sum", "max", "min", "prod")  # They reduce the last axis to a size of 1.
TERM_MULTIPLE = 16  # Packed weights are filled up with zeros to a multiple of so many terms.
WORD_TERMS = 4  # Packed 8-bit weights are int32 words, each with so many terms of one column.


class Node(NamedTuple):
    """A node is a tensor. An elementwise one has its inputs' shape, and these have other rules:

    | op        | attrs                                                                        |
    | input     | the name of its pointer                                                      |
    | number    | the value of every element                                                   |
    | sizes     | a vector's elements                                                          |
    | arange    | the start and the stride                                                     |
    | view      | for each input axis: the axis that walks it or None, a start and a stride    |
    | gather    | for each axis of the first input: the axis that walks it, or None for the    |
    |           | index that the next input gives                                              |
    | index     | the size of the axis. It counts negative indices from the end                |
    | concat    | the axis. Only a kernel's last node                                          |
    | product   | whether its second input is packed as [panel, term, column]. A product in 8  |
    |           | bits takes int8 times uint8                                                  |
    """

    op: str
    dtype: str
    shape: tuple[Extent, ...]
    inputs: tuple[int, ...] = ()  # These are the places of earlier nodes in the group.
    attrs: tuple[Any, ...] = ()


class Group(NamedTuple):
    """The kernel's parameters are the inputs' pointers, that of the result, and then `sizes`."""

    nodes: tuple[Node, ...]
    sizes: tuple[str, ...]

    @property
    def product(self) -> Node | None:
        return next((node for node in self.nodes if node.op == "product"), None)

    @property
    def multiplies_bytes(self) -> bool:
        product = self.product
        return bool(product and self.nodes[product.inputs[0]].dtype != product.dtype)


def arithmetic_of(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype
