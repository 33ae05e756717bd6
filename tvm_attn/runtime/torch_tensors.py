"""Views of torch tensors. This module is imported only once a caller has passed one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from tvm_attn.runtime import driver
from tvm_attn.runtime.journal import note_allocation
from tvm_attn.runtime.strides import dtype_name
from tvm_attn.runtime.views import Device, View

NO_GRADIENT = (
    "this result of tvm_attn has no backward pass and no forward-mode derivative; attention, "
    "varlen_attention, flex_attention and the projected layer have a backward pass"
)
_DTYPES = {dtype_name(d): d for d in vars(torch).values() if type(d) is torch.dtype}
_is_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_guards: Any = torch._C._dynamo.guards
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_PLAIN_HANDLERS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    torch._C._disabled_torch_function_impl,
)
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class TorchView(View):
    """A torch tensor. `described` is the plain tensor that holds its values, mostly itself."""

    __slots__ = ("described",)

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.device = device_of(name, tensor)
        if _is_jit_tracing() or (_dispatch_modes() and torch._C._get_dispatch_mode(_PROXY_MODE)):
            raise TypeError(
                f"{name}: got a tensor that is being traced, which would miss this call; "
                "expected a plain one, or tvm_attn.torch.scaled_dot_product_attention"
            )
        self.tensor = tensor
        plain = tensor if type(tensor) is torch.Tensor else _plain(name, tensor)
        self.described = described = plain.resolve_neg() if plain.is_neg() else plain
        try:
            self.pointer = described.data_ptr()
            self.shape = (*described.shape,)  # a torch.Size is slow to index
            self.strides = described.stride()
        except RuntimeError as error:  # sparse, nested, or inside a transform such as vmap
            raise TypeError(f"{name}: expected a plain strided tensor, but: {error}") from None
        if not self.pointer and tensor.numel():
            kind = type(tensor).__name__
            raise TypeError(f"{name}: got a {kind} with no memory, expected a plain strided tensor")
        self.dtype = _NAMES[described.dtype]
        if self.device:
            self.set_axes(self.shape, self.strides)

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        return _allocate(self.tensor.device if self.device else _CPU, self.device, shape, dtype)

    def maker(self) -> tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], int]]:
        new = self.tensor
        make = functools.partial(torch.empty, *new.shape, dtype=new.dtype, device=new.device)
        if new.is_cpu:  # This is how compiled code allocates, in half the time.
            make = functools.partial(
                _guards._empty_strided_cpu, (*new.shape,), new.stride(), new.dtype
            )
        return make, torch.Tensor.data_ptr

    def version(self) -> object:
        if self.tensor.is_inference():
            return None
        return self.pointer, self.shape, self.strides, self.tensor._version

    def is_writable(self) -> bool:
        return self.is_original()

    def is_original(self) -> bool:
        return self.described is self.tensor

    def tracks_gradient(self) -> bool:
        if self.tensor.requires_grad and torch.is_grad_enabled():
            return True
        if forward_ad._current_level < 0:
            return False
        # The compiler traces with tensors that have lost their tangents.
        if torch.compiler.is_compiling():
            raise NotImplementedError(NO_GRADIENT)
        return forward_ad.unpack_dual(self.tensor).tangent is not None

    def draw_seed(self) -> int:
        return int(torch.randint(2**62, (), device=_CPU))

    def draw_in_graph(self) -> View:
        return TorchView("seed", torch.randint(2**62, (), device=self.tensor.device))

    def mark_written(self) -> None:
        super().mark_written()
        mark_written([self.tensor])


mark_written = torch.autograd.graph.increment_version


def layout_of(tensor: torch.Tensor) -> tuple[object, ...] | None:
    """Returns all that a call sees of a plain tensor, or None if it is tracked or negated."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or tensor.is_neg():
        return None
    place = tensor.device
    stream = torch._C._cuda_getCurrentRawStream(place.index) if tensor.is_cuda else None
    return tensor.shape, tensor.stride(), tensor.dtype, place, stream


def guard_for(tensors: list[torch.Tensor]) -> Callable[..., bool] | None:
    """Returns a quick test of whether other tensors have the same `layout_of` as these."""
    if any(tensor.requires_grad for tensor in tensors):
        return None
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def redefines_functions(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a `__torch_function__` of its own."""
    handler = type(tensor).__torch_function__
    return getattr(handler, "__func__", handler) not in _PLAIN_HANDLERS


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor whose memory holds the values of this instance of a subclass."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    # A subclass that has already seen the operator passes itself on with Python's key turned off.
    has_seen_it = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    if dispatches and not has_seen_it:
        raise TypeError(
            f"{name}: got a {type(tensor).__name__}, whose __torch_dispatch__ would miss this "
            "call; expected a plain strided tensor"
        )
    if not redefines_functions(tensor):
        return tensor
    values = tensor.detach()  # The subclass may compute a new tensor for this.
    with torch._C.DisableTorchFunctionSubclass():
        return tensor if values.is_set_to(tensor) else values.as_subclass(torch.Tensor)


_CPU = torch.device("cpu")


def device_of(name: str, tensor: torch.Tensor) -> Device | None:
    """Returns the tensor's GPU with its current stream, or None for the CPU."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda or torch.version.hip:
        raise ValueError(
            f"{name}: got a tensor on {tensor.device}, expected one on the CPU or CUDA"
        )
    place = tensor.device
    # `torch.cuda.current_stream` would take as long as all the rest of a small call.
    return on_stream(place, place.index, torch._C._cuda_getCurrentRawStream(place.index))


@functools.lru_cache
def on_stream(place: torch.device, index: int, stream: int) -> Device:
    """Returns a device that allocates through PyTorch, which knows streams and graph captures."""
    return Device(driver.gpu(index), stream, functools.partial(_allocate, place))


def _allocate(
    place: torch.device, device: Device | None, shape: tuple[int, ...], dtype: str
) -> View:
    view = TorchView.__new__(TorchView)  # a new tensor needs none of the checks
    view.tensor = view.described = new = torch.empty(
        *shape or [()], dtype=_DTYPES[dtype], device=place
    )
    view.pointer = new.data_ptr()
    view.dtype = dtype
    view.device = device
    view.set_axes(shape, new.stride())
    return note_allocation(view)


class RefuseGradient(torch.autograd.Function):
    """Ties a result to its inputs, so that asking for a gradient fails instead of missing them."""

    @staticmethod
    def forward(ctx: object, result: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: object, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(NO_GRADIENT)

    @staticmethod
    def jvp(ctx: object, *tangents: torch.Tensor) -> NoReturn:
        raise NotImplementedError(NO_GRADIENT)
