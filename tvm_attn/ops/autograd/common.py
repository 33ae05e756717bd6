"""What the differentiable operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from tvm_attn.ops import scalars
from tvm_attn.runtime.tensors import describe

# An operator returns the output, the log of each row's sum, and each row's maximum.
Results = tuple[Tensor, Tensor, Tensor]
# Autograd's `ctx` has no type that declares what a backward pass reads from it.
Context: TypeAlias = Any


def as_tensor(name: str, value: object) -> Any:
    """Converts another library's tensor to torch's, and leaves None as it is."""
    if value is None or isinstance(value, Tensor):
        return value
    view = describe(name, value)
    if view.device:
        return torch.from_dlpack(value)
    bits = torch.from_numpy(view.distinct_bits().copy())
    return bits.view(getattr(torch, view.dtype)).expand(view.shape)


def number(name: str, value: object) -> float | None:
    """A float passes unchecked, since `torch.compile` may be tracing it."""
    return value if value is None or isinstance(value, float) else scalars.number(name, value)


def real_of(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the sums, and so of the lse."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def in_one_dtype(*tensors: Tensor) -> Sequence[Tensor]:
    """Under autocast, casts tensors to its dtype if they do not all have the same one."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and len({getattr(x, "dtype", None) for x in tensors}) > 1:
        dtype = torch.get_autocast_dtype(kind)
        return [x.to(dtype) if isinstance(x, Tensor) else x for x in tensors]
    return tensors


def refuse_second_derivative(*arguments: object) -> NoReturn:
    raise NotImplementedError("tvm_attn has no second derivative")


def refuse_other_derivatives() -> None:
    """Refuses forward mode and `torch.func`, which would silently get a derivative of zero."""
    refuse_forward_mode()
    if torch.compiler.is_compiling():
        return
    transforms = _functorch.get_interpreter_stack() or ()
    if any(x.key().name in ("Grad", "Jvp") for x in transforms):
        raise NotImplementedError(
            "this function of tvm_attn has no torch.func derivatives; use backward() or "
            "torch.autograd.grad"
        )


def refuse_forward_mode() -> None:
    """Each operator calls this too, because a recorded graph reaches the operator directly."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError("tvm_attn has no forward-mode derivatives; use backward()")


def empty_results(q: Tensor, v: Tensor, rows: tuple[int, ...]) -> Results:
    refuse_forward_mode()
    real = real_of(q.dtype)
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, q.new_empty(rows, dtype=real), q.new_empty(rows, dtype=real)


def empty_gradients(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def joined(results: Results, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output, and if it is wanted the lse, whose two parts the operator keeps apart."""
    out, log_sum, row_max = results
    return (out, log_sum + row_max) if return_lse else out
