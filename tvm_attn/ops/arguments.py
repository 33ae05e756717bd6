"""Turns views into a kernel's arguments, and calls the row kernels."""

from __future__ import annotations

import math

from tvm_attn.ops import checks
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import copied, reshaped
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import NO_DIMS

_SERIAL_ELEMENTS = 2**15  # So many elements take less time than waking another thread.


def operand(view: View | None, count: int, strides: Ints | None = None) -> Ints:
    """Returns a tensor's pointer, type code and first `count` strides, or the given strides."""
    if view is None:
        return (0,) * (count + 2)
    # An empty tensor may have no address, but must not pass for an absent one.
    return (view.pointer or 1, TYPE_CODES[view.dtype], *(strides or view.strides)[:count])


def as_rows(view: View) -> View:
    """Returns the tensor as `[rows, last axis]` with dense rows, and copies it only if it must."""
    rows = reshaped(view, (math.prod(view.shape[:-1]), view.shape[-1]))
    return rows if rows.strides[-1] == 1 else copied(rows)


def run_rows(
    op: str, real: str, device: Device | None, elements: int, arguments: Arguments
) -> bool:
    """Runs a row kernel, and returns whether it accepted the call."""
    kernel = find_kernel(op, real, NO_DIMS, None, False, target_of(device))
    return not kernel(workers(device, elements > _SERIAL_ELEMENTS), arguments)


class Tokens:
    """How a tensor of heads holds its tokens: `[B,H,L,D]`, `[B,L,H,D]`, or packed as `[T,H,D]`.

    Packed tokens with no offsets count as one sequence.
    """

    def __init__(
        self, name: str, view: View, layout: str, cu_seqlens: Tensor | None = None
    ) -> None:
        self.offsets = None if cu_seqlens is None else checks.offsets("cu_seqlens", cu_seqlens)
        self.layout = layout = "lhd" if self.offsets else layout
        if len(view.shape) != len(layout):
            axes = "T, H, D" if layout == "lhd" else ", ".join(layout.upper())
            raise ValueError(f"{name}: got shape {view.shape}, expected [{axes}]")
        self.heads = view.shape[layout.index("h")]
        self.length = view.shape[layout.index("l")]
        self.width = checks.head_size(name, view)
        if layout == "lhd":
            self.batch = self.offsets.shape[0] - 1 if self.offsets else 1
            self.shape: Ints = (self.length,)
        else:
            self.batch = view.shape[0]
            self.shape = (self.batch, self.length)
        self.count = math.prod(self.shape)
        self.arguments: Arguments = {
            "offsets": operand(self.offsets, 1),
            "tokens": self.count,
            "length": self.length,
        }

    def operand(self, view: View) -> Ints:
        """Returns a view with dense rows as a kernel's tensor, by sequence, head and token."""
        by_sequence = view.strides[0] if "b" in self.layout else 0
        by_head = view.strides[self.layout.index("h")]
        by_token = view.strides[self.layout.index("l")]
        return operand(view, 3, (by_sequence, by_head, by_token))

    def explain(self) -> None:
        """Raises if the offsets are why a kernel has refused the call."""
        if self.offsets:
            checks.offset_values("cu_seqlens", self.offsets, self.count)
