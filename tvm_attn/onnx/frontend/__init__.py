"""Imports ONNX to Relax, with every size either symbolic or known."""

# Each adds its converters to `node.CONVERTERS`.
from tvm_attn.onnx.frontend import (  # noqa: F401
    arithmetic,
    attention,
    borrowed,
    microsoft,
    movement,
    normalization,
    products,
    resize,
)
