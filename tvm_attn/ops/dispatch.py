"""Decides what PyTorch gets to see of a call. Nothing here imports it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `torch.compile` break its graph and call the function as it is."""
    disabled: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        # `is_compiling` is false in a frame that it has given up on, though it watches the next.
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return call


def autograd_for(first: Any, *others: Any) -> Any:
    """The differentiable operators, if PyTorch has to see a call on these tensors. Other calls skip
    its dispatcher, which takes longer than a small attention."""
    torch: Any = sys.modules.get("torch")
    if not isinstance(first, getattr(torch, "Tensor", ())):  # another thread may be importing it
        return None
    if not torch.compiler.is_compiling() and not _is_watched(torch, first, others):
        return None
    from tvm_attn.ops import autograd

    return autograd


def _is_watched(torch: Any, first: Any, others: tuple[Any, ...]) -> bool:
    if type(first) is not torch.Tensor or first.is_meta:
        return True
    state = torch._C
    if state._len_torch_dispatch_stack() or state._is_tracing():
        return True
    if state._are_functorch_transforms_active() or state._is_any_autocast_enabled():
        return True
    if torch.is_grad_enabled():
        for tensor in (first, *others):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False
