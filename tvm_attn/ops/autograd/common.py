"""What the differentiable operators share."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from tvm_attn.runtime.tensors import describe

Results = tuple[Tensor, Tensor, Tensor]  # the output, and each row's log of its sum and its maximum
_NO_OTHER_DERIVATIVES = (
    "tvm_attn has no forward-mode or torch.func derivatives; use backward() or torch.autograd.grad"
)


def as_tensor(name: str, value: Any) -> Any:
    """Another library's tensor as torch's. None stays."""
    if value is None or isinstance(value, Tensor):
        return value
    view = describe(name, value)
    if view.device:
        return torch.from_dlpack(value)
    return (
        torch.from_numpy(view.distinct_bits().copy())
        .view(getattr(torch, view.dtype))
        .expand(view.shape)
    )


def in_one_dtype(*tensors: Any) -> Any:
    """Under autocast, those of different dtypes take its dtype."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and len({getattr(x, "dtype", None) for x in tensors}) > 1:
        dtype = torch.get_autocast_dtype(kind)
        return [x.to(dtype) if isinstance(x, Tensor) else x for x in tensors]
    return tensors


def refuse_second_derivative(*arguments: Any) -> NoReturn:
    raise NotImplementedError("tvm_attn has no second derivative")


def refuse_other_derivatives() -> None:
    """These would take the derivative of an operator that has no rule for them for zero."""
    refuse_forward_mode()
    if torch.compiler.is_compiling():
        return
    transforms = _functorch.get_interpreter_stack() or ()
    if any(x.key().name in ("Grad", "Jvp") for x in transforms):
        raise NotImplementedError(_NO_OTHER_DERIVATIVES)


def refuse_forward_mode() -> None:
    """Each operator asks too, because a graph that was recorded earlier calls it directly."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(_NO_OTHER_DERIVATIVES)


def empty_results(q: Tensor, v: Tensor, rows: tuple[int, ...]) -> Results:
    refuse_forward_mode()
    real = torch.float64 if q.dtype == torch.float64 else torch.float32
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, q.new_empty(rows, dtype=real), q.new_empty(rows, dtype=real)


def empty_gradients(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def joined(results: Results, return_lse: bool) -> Any:
    out, log_sum, peak = results
    return (out, log_sum + peak) if return_lse else out
