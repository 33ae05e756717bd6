"""Views of torch tensors. Imported only once a caller has passed one."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from tvm_attn.runtime.tensors import View

NO_GRADIENT = (
    "this result of tvm_attn has no backward pass and no forward-mode derivative; attention, "
    "varlen_attention, flex_attention and the projected layer have a backward pass"
)
_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class TorchView(View):
    __slots__ = ("described",)

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        if not tensor.is_cpu:
            raise ValueError(f"{name}: got a tensor on {tensor.device}, expected one on the CPU")
        if _is_jit_tracing() or (_dispatch_modes() and torch._C._get_dispatch_mode(_PROXY_MODE)):
            raise TypeError(
                f"{name}: got a tensor that is being traced, which would miss this call; "
                "expected a plain one, or tvm_attn.torch.scaled_dot_product_attention"
            )
        self.tensor = tensor
        self.described = described = tensor.resolve_neg() if tensor.is_neg() else tensor
        try:
            self.pointer = described.data_ptr()
            self.shape = (*described.shape,)  # a torch.Size is slow to index
            self.strides = described.stride()
        except RuntimeError as error:  # sparse, nested, or inside a transform such as vmap
            raise TypeError(f"{name}: expected a plain strided tensor, but: {error}") from None
        if not self.pointer and tensor.numel():
            kind = type(tensor).__name__
            raise TypeError(f"{name}: got a {kind} with no memory, expected a plain strided tensor")
        self.dtype = _NAMES[tensor.dtype]

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        view = TorchView.__new__(TorchView)  # a new tensor needs none of the checks
        view.tensor = view.described = new = torch.empty(
            *shape or [()], dtype=_DTYPES[dtype], device=_CPU
        )
        view.pointer, view.shape, view.strides = new.data_ptr(), shape, new.stride()
        view.dtype = dtype
        return view

    def is_writable(self) -> bool:
        return self.is_original()

    def is_original(self) -> bool:
        return self.described is self.tensor

    def tracks_gradient(self) -> bool:
        if self.tensor.requires_grad and torch.is_grad_enabled():
            return True
        return forward_ad._current_level >= 0 and forward_ad.unpack_dual(self.tensor)[1] is not None

    def draw_seed(self) -> int:
        return int(torch.randint(2**62, ()))

    def mark_written(self) -> None:
        torch.autograd.graph.increment_version(self.tensor)


_CPU = torch.device("cpu")


class RefuseGradient(torch.autograd.Function):
    """Ties a result to its inputs, so that asking for a gradient fails instead of missing them."""

    @staticmethod
    def forward(ctx: Any, result: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError(NO_GRADIENT)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Any:
        raise NotImplementedError(NO_GRADIENT)
