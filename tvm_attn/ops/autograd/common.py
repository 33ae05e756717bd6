"""What the differentiable operators share."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from tvm_attn.runtime.tensors import describe

Results = tuple[Tensor, Tensor, Tensor]  # the output, and each row's log of its sum and its maximum


def as_tensor(name: str, value: Any) -> Any:
    """Another library's tensor as torch's. None stays."""
    if value is None or isinstance(value, Tensor):
        return value
    view = describe(name, value)
    bits = np.array(view.numpy(), order="C").view(f"i{view.numpy().itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, view.dtype))


def refuse_other_derivatives() -> None:
    """These would take the derivative of an operator that has no rule for them for zero."""
    if torch.compiler.is_compiling():
        return
    transforms = _functorch.get_interpreter_stack() or ()
    if forward_ad._current_level >= 0 or any(x.key().name in ("Grad", "Jvp") for x in transforms):
        raise NotImplementedError(
            "tvm_attn has no forward-mode or torch.func derivatives; use backward() or "
            "torch.autograd.grad"
        )


def empty_results(q: Tensor, v: Tensor, rows: tuple[int, ...]) -> Results:
    real = torch.float64 if q.dtype == torch.float64 else torch.float32
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, q.new_empty(rows, dtype=real), q.new_empty(rows, dtype=real)


def empty_gradients(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def joined(results: Results, return_lse: bool) -> Any:
    out, log_sum, peak = results
    return (out, log_sum + peak) if return_lse else out
