"""What the back end compiles, whether it comes from ONNX or from a Relax module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tvm

from tvm_attn.relax.backend.obstacles import Obstacles
from tvm_attn.relax.graph import Value

_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("float32", "float64", "float16", "bfloat16", "bool", *_INTEGERS)


class Port(NamedTuple):
    """An input or an output, as a run's caller knows it."""

    name: str
    declared: list[int | str | None]
    default: tuple[list[int], list[float]] | None = (
        None  # the shape and values of an optional input
    )


@dataclass
class Model:
    module: tvm.IRModule  # It holds the TensorIR functions that `function` calls.
    function: Value  # It takes tensors, and returns a flat tuple of them.
    inputs: list[Port]
    outputs: list[Port]
    labels: dict[Value, str]  # what errors and the report call a variable
    # These free variables are constants, of which TVM holds no copy.
    weights: Mapping[Value, np.ndarray] = field(default_factory=dict)
    # Each output here continues an input, and the next run takes it in that input's place.
    cache: list[tuple[int, int]] = field(default_factory=list)  # the places of input and output
    # If the front end has met any, `function` is only a part of the model, in which to find more.
    obstacles: Obstacles = field(default_factory=Obstacles)

    def label(self, value: Value) -> str | None:
        return self.labels.get(value)
