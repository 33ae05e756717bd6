"""What a fused kernel computes. This is its identity, as a spec is an attention kernel's."""

from __future__ import annotations

from typing import Any, NamedTuple

Extent = int | str  # a string names a parameter of the kernel

REDUCTIONS = ("sum", "max", "min", "prod")  # over the last axis, which they leave with a size of 1
TERM_MULTIPLE = 8  # packed weights have so many terms, filled up with zeros


class Step(NamedTuple):
    """One tensor. An elementwise step has the shape of its inputs, and these have their own rules:

    | op        | attrs                                                                        |
    | input     | the name of its pointer                                                      |
    | number    | the value of every element                                                   |
    | sizes     | a vector's elements                                                          |
    | arange    | start and step                                                               |
    | view      | for each axis of the input: the axis that walks it or None, a start, a step  |
    | gather    | for each axis of the first input: the axis that walks it, or None for the    |
    |           | index that the next input gives                                              |
    | index     | the size of the axis. It counts negative indices from the end                |
    | concat    | the axis. Only a kernel's last step                                          |
    | product   | whether its second input is packed as [strip, term, column]                  |
    """

    op: str
    dtype: str
    shape: tuple[Extent, ...]
    inputs: tuple[int, ...] = ()  # the places of earlier steps
    attrs: tuple[Any, ...] = ()


class Group(NamedTuple):
    """The kernel's parameters are the inputs' pointers, that of the result, and then `sizes`."""

    steps: tuple[Step, ...]
    sizes: tuple[str, ...]

    @property
    def product(self) -> Step | None:
        return next((step for step in self.steps if step.op == "product"), None)


def arithmetic_of(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype
