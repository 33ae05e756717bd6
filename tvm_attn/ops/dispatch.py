"""Decides what PyTorch gets to see of a call. Nothing here imports it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `torch.compile` break its graph and call the function as it is."""
    disabled: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        # `is_compiling` cannot decide this. It is false in a frame that the compiler has given up
        # on, although the compiler still watches the frames that this one calls.
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return call


def recorded(function: Callable[P, R]) -> Callable[P, R]:
    """Shows a call on a cache to compilers and tracers as the operator of the function's name."""
    name = function.__name__
    between_graphs = uncompiled(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        torch: Any = sys.modules.get("torch")
        first = arguments[0] if arguments else next(iter(options.values()), None)
        if not isinstance(first, getattr(torch, "Tensor", ())) or not is_recording(torch):
            return function(*arguments, **options)
        from tvm_attn.ops.autograd import cache

        operator = cache.OPERATORS[name]
        given = operator.bind(arguments, options)
        if given.get("score_mod") is None and given.get("mask_mod") is None:
            return operator.record(given)
        if not torch.compiler.is_dynamo_compiling():
            return between_graphs(*arguments, **options)
        from tvm_attn.ops.autograd import flex_compiled

        return flex_compiled.on_cache(name, given, lambda: between_graphs(*arguments, **options))

    return call


def autograd_for(first: object, *others: object) -> Any:
    """Returns the module `autograd` if PyTorch has to see a call on these tensors, and else None.

    Other calls skip PyTorch's dispatcher, which takes longer than a small attention.
    """
    torch: Any = sys.modules.get("torch")
    # Another thread may be importing torch, which then has no `Tensor` yet.
    if not isinstance(first, getattr(torch, "Tensor", ())):
        return None
    if not _is_watched(torch) and not _has_watched_tensor(torch, first, others):
        return None
    from tvm_attn.ops import autograd

    return autograd


def is_plain_eager(torch: Any) -> bool:
    """Whether no compiler, tracer, transform, mode, autocast or forward AD is at work."""
    try:
        return not (
            _is_watched(torch)
            or torch._C._dynamo.eval_frame.get_eval_frame_callback()
            or torch._C._len_torch_function_stack()
            or torch.autograd.forward_ad._current_level >= 0
        )
    except AttributeError:  # Another thread is importing torch.
        return False


def is_recording(torch: ModuleType) -> bool:
    """Whether a compiler, a tracer or a dispatch mode is taking note of operators."""
    state = torch._C
    return torch.compiler.is_compiling() or state._len_torch_dispatch_stack() or state._is_tracing()


def _is_watched(torch: ModuleType) -> bool:
    """Whether every call has to pass PyTorch's dispatcher, whatever its tensors are."""
    state = torch._C
    return (
        is_recording(torch)
        or state._are_functorch_transforms_active()
        or state._is_any_autocast_enabled()
    )


def _has_watched_tensor(torch: ModuleType, first: Any, others: tuple[object, ...]) -> bool:
    """Whether autograd or a subclass has a say in the call."""
    plain = torch.Tensor
    if type(first) is not plain or first.is_meta:
        return True
    for tensor in others:
        if tensor is not None and type(tensor) is not plain and _is_subclass(torch, tensor):
            return True
    if torch.is_grad_enabled():
        for tensor in (first, *others):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return torch.autograd.forward_ad._current_level >= 0 and _has_tangent(torch, (first, *others))


def _has_tangent(torch: ModuleType, tensors: tuple[object, ...]) -> bool:
    unpack = torch.autograd.forward_ad.unpack_dual
    return any(unpack(x).tangent is not None for x in tensors if isinstance(x, torch.Tensor))


def _is_subclass(torch: ModuleType, tensor: object) -> bool:
    """A parameter, such as a model's sinks, behaves as a plain tensor does."""
    return isinstance(tensor, torch.Tensor) and type(tensor) is not torch.nn.Parameter
