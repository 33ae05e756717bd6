"""Calls for which PyTorch writes out the scores, and so has every kind of derivative.

The kernels give the output and plain gradients. Any other derivative is of the same function, with
the same dropout pattern, spelled in PyTorch's operators.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from tvm_attn.ops import scalars
from tvm_attn.ops.autograd.attention import Inputs, backward_operator, run_backward, run_forward
from tvm_attn.ops.autograd.common import Context, Results, real_of
from tvm_attn.ops.autograd.seed import draw_seed
from tvm_attn.ops.dispatch import autograd_for
from tvm_attn.torch.broadcast import with_four_axes
from tvm_attn.torch.switch.choice import (
    FEW_TOKENS,
    FEWEST_TOKENS,
    Left,
    count_left,
    count_taken,
    distinct,
    launch,
)
from tvm_attn.torch.switch.pattern import kept_pairs

_OTHER_DERIVATIVE = "forward mode, a second derivative or torch.func needs PyTorch's operators"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
) -> Tensor:
    transforms = [x.key().name for x in _functorch.get_interpreter_stack() or ()]
    is_transformed = bool(transforms) or forward_ad._current_level >= 0
    # Only PyTorch's dropout knows what `vmap` asks of its randomness.
    if is_transformed and (not dropout_p or not {"Grad", "Jvp"}.issuperset(transforms)):
        raise Left(_OTHER_DERIVATIVE)
    if min(query.shape[-2], key.shape[-2]) < FEWEST_TOKENS:
        raise Left(FEW_TOKENS)
    inputs, shape = inputs_of(query, key, value, attn_mask, is_causal, scale, enable_gqa, dropout_p)
    if is_transformed:
        out = _in_pytorch(inputs)
        count_left(_OTHER_DERIVATIVE)
    elif torch._C._len_torch_dispatch_stack():
        # A call that the kernels refuse has PyTorch's pattern without the mode, and so with it.
        with _disable_current_modes(), torch.no_grad():
            launch(run_forward, *inputs)
        out = _in_pytorch(inputs)
        count_left("a dispatch mode expects PyTorch's operators")
    else:
        out = _on_kernels(inputs)
        count_taken()
    return out.view(shape)


def inputs_of(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
) -> tuple[Inputs, tuple[int, ...]]:
    """Returns the inputs of `tvm_attn::forward`, and the shape of PyTorch's result."""
    if not query.dtype == key.dtype == value.dtype:
        raise Left("query, key and value differ in dtype")
    q, k, v, mask, shape = with_four_axes(query, key, value, attn_mask, enable_gqa)
    inputs = Inputs(
        *(q, k, v, mask),
        sinks=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        seed=draw_seed() if scalars.dropout(dropout_p, None) else None,
        causal=is_causal,
        left=None,
        right=None,
        align="top_left",
        scale=scale,
        softcap=None,
        dropout_p=dropout_p,
        layout="bhld",
        quantize=None,
    )
    return inputs, shape


def _on_kernels(inputs: Inputs) -> Tensor:
    q, k, v, mask = inputs[:4]
    if not autograd_for(q, k, v, mask):
        return launch(run_forward, *inputs)[0]
    # PyTorch keeps copies here, so a program may write to its tensors before the backward pass.
    if mask is not None:
        mask = mask.clone() if mask.requires_grad else distinct(mask).clone()
    return _Attention.apply(q.clone(), k.clone(), v.clone(), mask, inputs[4:]).clone()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rest: tuple[Any, ...]
    ) -> Tensor:
        results = launch(run_forward, q, k, v, mask, *rest)
        ctx.save_for_backward(q, k, v, mask, *results)
        ctx.rest = rest
        return results[0]

    @staticmethod
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, log_sum, row_max = ctx.saved_tensors
        inputs = Inputs(*tensors, *ctx.rest)
        *_, wants_mask, _ = is_wanted = ctx.needs_input_grad
        try:
            if torch.is_grad_enabled() or forward_ad._current_level >= 0:
                raise Left(_OTHER_DERIVATIVE)
            results = out, log_sum, row_max
            found = launch(_gradients, *inputs, dout=dout, results=results, wants_mask=wants_mask)
        except Left as reason:
            count_left(reason)
            return _gradients_in_pytorch(inputs, dout, is_wanted)
        count_taken()
        return tuple(x if wanted else None for x, wanted in zip(found, is_wanted, strict=True))


def _gradients(
    *inputs: object, dout: Tensor, results: Results, wants_mask: bool
) -> tuple[Tensor, ...]:
    """The inputs come first, since `launch` tells kernels apart by q, k and v."""
    # Only the dispatcher can loop over batched gradients, but it takes its time.
    is_batched = _functorch.is_legacy_batchedtensor(dout)
    run = backward_operator if is_batched or autograd_for(dout) else run_backward
    return run(dout, *results, torch.zeros_like(results[1]), wants_mask, *inputs)


def _gradients_in_pytorch(
    inputs: Inputs, dout: Tensor, is_wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    with torch.enable_grad():
        out = _in_pytorch(inputs)
    sources: list[Any] = [inputs[n] for n, wanted in enumerate(is_wanted) if wanted]
    found = iter(torch.autograd.grad(out, sources, dout, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if wanted else None for wanted in is_wanted)


def _in_pytorch(inputs: Inputs) -> Tensor:
    """Computes what the kernels do, in the dtype of their sums."""
    real = real_of(inputs.q.dtype)
    batch, heads, queries, width = inputs.q.shape
    k, v = (x.to(real).repeat_interleave(heads // x.shape[1], 1) for x in (inputs.k, inputs.v))
    mask, keys = inputs.mask, k.shape[2]
    if inputs.causal:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=k.device).tril()
    with torch.autocast("cpu", enabled=False):
        scores = inputs.q.to(real) * (width**-0.5 if inputs.scale is None else inputs.scale) @ k.mT
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        probabilities = torch.ops.aten._safe_softmax(scores, -1)
        if inputs.seed is not None:
            p = inputs.dropout_p
            kept = kept_pairs(int(inputs.seed), p, (batch, heads, queries, keys))
            probabilities = probabilities * torch.from_numpy(kept) * (1 / (1 - p) if p < 1 else 0)
        return (probabilities @ v).to(inputs.q.dtype)
