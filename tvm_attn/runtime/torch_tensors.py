"""Views of torch tensors. Imported only once a caller has passed one."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from tvm_attn.runtime import driver
from tvm_attn.runtime.device import Device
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
        self.device = device_of(name, tensor)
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
        if self.device:
            self.set_axes(self.shape, self.strides)

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        return _allocate(self.tensor.device if self.device else _CPU, self.device, shape, dtype)

    def version(self) -> object:
        tensor = self.tensor
        return (
            None
            if tensor.is_inference()
            else (self.pointer, self.shape, self.strides, tensor._version)
        )

    def is_writable(self) -> bool:
        return self.is_original()

    def is_original(self) -> bool:
        return self.described is self.tensor

    def tracks_gradient(self) -> bool:
        if self.tensor.requires_grad and torch.is_grad_enabled():
            return True
        return forward_ad._current_level >= 0 and forward_ad.unpack_dual(self.tensor)[1] is not None

    def draw_seed(self) -> int:
        return int(torch.randint(2**62, (), device=_CPU))

    def mark_written(self) -> None:
        torch.autograd.graph.increment_version(self.tensor)


_CPU = torch.device("cpu")


def device_of(name: str, tensor: torch.Tensor) -> Device | None:
    """With the stream that is current on the tensor's GPU."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda or torch.version.hip:
        raise ValueError(
            f"{name}: got a tensor on {tensor.device}, expected one on the CPU or CUDA"
        )
    place = tensor.device
    return on_stream(place, place.index, torch.cuda.current_stream(place).cuda_stream)


@functools.lru_cache
def on_stream(place: torch.device, index: int, stream: int) -> Device:
    """PyTorch's allocator knows the stream's order, and a graph that is being captured."""
    return Device(driver.gpu(index), stream, functools.partial(_allocate, place))


def _allocate(
    place: torch.device, device: Device | None, shape: tuple[int, ...], dtype: str
) -> View:
    view = TorchView.__new__(TorchView)  # a new tensor needs none of the checks
    view.tensor = view.described = new = torch.empty(
        *shape or [()], dtype=_DTYPES[dtype], device=place
    )
    view.pointer, view.dtype, view.device = new.data_ptr(), dtype, device
    view.set_axes(shape, new.stride())
    return view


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
