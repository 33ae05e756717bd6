"""CPU kernels for the operators behind `torch.nn.attention.varlen`.

PyTorch has none to leave a call to, so these raise what they cannot take.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops.backward import varlen_attention_backward
from tvm_attn.ops.checks import Window
from tvm_attn.ops.forward import varlen_attention
from tvm_attn.ops.paged import paged_attention
from tvm_attn.torch.switch.choice import count_taken


def forward(q: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    out = torch.empty_like(q)
    lse = forward_into(out, q, *arguments, **options)
    # These stand for the state of dropout's generator and for the debug mask.
    state, unused = (q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out, lse, state, unused, q.new_empty(0)


@torch.no_grad()
def forward_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor:
    """Returns the lse. `num_splits` has no effect, since results never depend on the batch."""
    _refuse(
        dropout_p=dropout_p,
        return_debug_mask=return_debug_mask,
        alibi_slopes=alibi_slopes is not None,
    )
    window = _window(is_causal, window_size_left, window_size_right)
    options: dict[str, Any] = {"window": window, "scale": scale, "return_lse": True, "out": out}
    if seqused_k is None:
        if block_table is not None:
            raise ValueError(
                "seqused_k: got None with a block_table, expected each sequence's keys"
            )
        _, lse = varlen_attention(q, k, v, cu_seq_q, cu_seq_k, **options)
    else:
        if block_table is None:
            block_table = _token_table(cu_seq_k, seqused_k)
            k, v = k[:, None], v[:, None]
        caches = k.transpose(1, 2), v.transpose(1, 2)
        _, lse = paged_attention(
            q, *caches, cu_seq_q, seqused_k, block_table, causal=False, **options
        )
    count_taken()
    return lse.float()


@torch.no_grad()
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    _refuse(dropout_p=dropout_p)
    window = _window(is_causal, window_size_left, window_size_right)
    options: dict[str, Any] = {"window": window, "scale": scale}
    offsets = cu_seq_q, cu_seq_k
    if q.dtype == torch.float64:  # PyTorch's lse is always float32.
        _, lse = varlen_attention(q, k, v, *offsets, **options, return_lse=True)
    gradients = varlen_attention_backward(dout, q, k, v, out, lse, *offsets, **options)
    count_taken()
    return tuple(map(_laid_out_like, (q, k, v), gradients))


def _refuse(**options: object) -> None:
    for name, is_used in options.items():
        if is_used:
            raise NotImplementedError(f"{name}: tvm_attn's CPU kernel does not take this option")


def _window(is_causal: bool, left: int | None, right: int | None) -> Window:
    """A negative side has no bound."""
    left, right = (None if side is None or side < 0 else side for side in (left, right))
    return left, 0 if is_causal else right


def _token_table(offsets: Tensor | None, used: Tensor) -> Tensor:
    """Packed keys with gaps between their sequences are a cache with one token in each page."""
    if offsets is None or offsets.shape != (used.numel() + 1,):
        raise ValueError("cu_seq_k: expected an offset for each entry of seqused_k, and one more")
    if ((used < 0) | (used > offsets.diff())).any():
        raise ValueError("seqused_k: expected at most the keys that cu_seq_k gives each sequence")
    return offsets[:-1, None] + torch.arange(max(used.tolist(), default=0), device=used.device)


def _laid_out_like(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Compiled code expects a gradient to have the strides of `empty_like`."""
    expected = torch.empty_like(tensor)
    return gradient if gradient.stride() == expected.stride() else expected.copy_(gradient)
