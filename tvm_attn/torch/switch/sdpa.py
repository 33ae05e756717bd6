"""`scaled_dot_product_attention` itself, before PyTorch has chosen a kernel for it.

Only here can the switch take what PyTorch has no fused kernel for, such as dropout. The rest goes
on to the operators in `flash`, but for a plain call without gradients, which is cheaper from here.

A checkpoint repeats a call outside the contexts of its first run. So whose dropout pattern a call
gets must not depend on the need for gradients, on `sdpa_kernel`, or on a mode that only watches.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import DispatchKeySet, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tvm_attn.ops.dispatch import autograd_for, is_recording
from tvm_attn.torch.sdpa import attend_dense
from tvm_attn.torch.switch import compiled, unfused
from tvm_attn.torch.switch.choice import REFUSALS, Left, Stock, count_left, count_taken, launch

_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])
_FUSED = SDPBackend.FLASH_ATTENTION.value


def attend(
    stock: Stock,
    keys: DispatchKeySet,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = q, k, v, mask, dropout_p, is_causal
    is_plain = _PLAIN.issuperset(map(type, arguments[:4]))
    if not dropout_p and (
        not is_plain or is_recording(torch) or torch._C._are_functorch_transforms_active()
    ):
        return stock(keys, *arguments, scale=scale, enable_gqa=enable_gqa)

    def is_fused() -> bool:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        return not dropout_p and torch._fused_sdp_choice(*arguments, **options) == _FUSED

    call = q, k, v, mask, is_causal, scale, enable_gqa, dropout_p
    reason = None
    try:
        _require_usual(*arguments, enable_gqa)
        if dropout_p and (not is_plain or _is_traced()):
            return compiled.attend(*call)
        if not dropout_p and not autograd_for(q, k, v, mask):
            out = launch(attend_dense, *call)
            count_taken()
            return out
        if not is_fused():
            return unfused.attend(*call)
    except REFUSALS as refusal:
        reason = str(refusal)
    out = stock(keys, *arguments, scale=scale, enable_gqa=enable_gqa)
    # The fused operator counts for itself, and a compiler's trace is no call.
    if reason and not torch.compiler.is_compiling() and not is_fused():
        count_left(reason)
    return out


def _is_traced() -> bool:
    """`is_compiling` cannot tell, since it also holds while another thread compiles."""
    modes = _get_current_dispatch_mode_stack()
    return torch._C._is_tracing() or any(mode.is_infra_mode() for mode in modes)


def _require_usual(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> None:
    """The drop-in takes more than PyTorch does, whose errors have to stay.

    Sizes may be symbols, and a comparison of those would put a guard on the program's graph.
    """
    # PyTorch's dropout is in its math kernel, whether the fused one is allowed or not.
    if not (torch._C._get_math_sdp_enabled() and (dropout_p or torch._C._get_flash_sdp_enabled())):
        raise Left("the program has chosen PyTorch's kernel, with sdpa_kernel")
    if statically_known_true(q.numel() * k.numel() * v.numel() == 0):
        raise Left("a tensor is empty")
    if mask is not None and (
        is_causal or mask.dim() < 2 or mask.dtype not in (torch.bool, torch.float32, q.dtype)
    ):
        raise Left("the mask is of a kind that PyTorch may refuse")
    if min(q.dim(), k.dim(), v.dim()) < 2 + enable_gqa:
        raise Left("a tensor has too few axes")
