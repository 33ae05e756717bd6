"""`attention` and `varlen_attention` as the operators `tvm_attn::forward` and `::backward`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import scalars
from tvm_attn.ops.autograd import common
from tvm_attn.ops.autograd.common import Results
from tvm_attn.ops.autograd.seed import draw_seed
from tvm_attn.ops.backward import Backward
from tvm_attn.ops.call import Call, packed_call, strided_call

_TENSORS = "q", "k", "v", "mask", "sinks", "cu_seqlens_q", "cu_seqlens_k"
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seed, bool causal, SymInt? left, SymInt? right, str? align, "
    "float? scale, float? softcap, float dropout_p, str layout, str? quantize"
)


def attention(q: Any, k: Any, v: Any, mask: Any, sinks: Any, *options: Any) -> Any:
    return _apply((q, k, v, mask, sinks, None, None), *options)


def varlen_attention(q: Any, k: Any, v: Any, sinks: Any, offsets: Any, *options: Any) -> Any:
    return _apply((q, k, v, None, sinks, *offsets), *options)


def _apply(
    given: tuple[Any, ...],
    causal: Any,
    window: Any,
    align: Any,
    scale: Any,
    softcap: Any,
    dropout_p: Any,
    seed: Any,
    return_lse: Any,
    layout: Any = "bhld",
    quantize: Any = None,
) -> Any:
    """Checks what the dispatcher would refuse less clearly. The operator checks the rest."""
    common.refuse_other_derivatives()
    tensors = [common.as_tensor(name, x) for name, x in zip(_TENSORS, given, strict=True)]
    for name, x in zip("qkv", tensors, strict=False):
        if x is None:
            raise TypeError(f"{name}: got None, expected a tensor")
    tensors[:3] = common.in_one_dtype(*tensors[:3])
    scalars.band(causal, window, align, None)
    scalars.choice("layout", layout, scalars.LAYOUTS)
    if quantize is not None:
        scalars.choice("quantize", quantize, ("int8",))
    numbers = [
        x if x is None or isinstance(x, float) else scalars.number(name, x)
        for name, x in (("scale", scale), ("softcap", softcap))
    ]
    left, right = (None if x is None else min(int(x), 2**62) for x in window or (None, None))
    key = None
    if dropout_p := scalars.dropout(dropout_p, seed):
        is_eager_on_gpu = tensors[0].is_cuda and not torch.compiler.is_compiling()
        if seed is None and is_eager_on_gpu and torch.cuda.is_current_stream_capturing():
            raise ValueError(scalars.SEED_IN_GRAPH)
        key = draw_seed() if seed is None else torch.tensor(scalars.seed(seed), device="cpu")
    band = bool(causal), left, right, align
    results = _forward(*tensors, key, *band, *numbers, dropout_p, layout, quantize)
    return common.joined(results, scalars.flag("return_lse", return_lse))


def _open(*arguments: Any) -> Call:
    common.refuse_forward_mode()
    q, k, v, mask, sinks, q_offsets, k_offsets, seed, causal, left, right, align = arguments[:12]
    scale, softcap, dropout_p, layout, _ = arguments[12:]
    if q_offsets is None:
        call = strided_call(q, k, v, mask, causal, (left, right), align, layout)
    else:
        call = packed_call(q, k, v, q_offsets, k_offsets, causal, (left, right), align)
    call.set_scores(scale, softcap, sinks)
    call.set_dropout(dropout_p, None if seed is None else int(seed))
    return call


@torch.library.custom_op(
    "tvm_attn::forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
def _forward(*arguments: Any) -> Results:
    call = _open(*arguments)
    out, log_sum, peak = call.run_in_parts(call.forward_op(arguments[-1]))
    return out.tensor, log_sum.tensor, peak.tensor


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    is_packed, layout = rest[2] is not None, rest[-2]
    rows = q.transpose(-3, -2) if is_packed or layout == "blhd" else q
    return common.empty_results(q, v, rows.shape[:-1])


@torch.library.custom_op(
    "tvm_attn::backward",
    mutates_args=(),
    schema="(Tensor dout, Tensor out, Tensor log_sum, Tensor peak, Tensor dlse, bool wants_mask, "
    f"{_ARGUMENTS}) -> Tensor[]",
)
def _backward(*all_arguments: Any) -> list[Tensor]:
    """dq, dk and dv, then the gradients of the mask if it is wanted, and of any sinks."""
    dout, out, log_sum, peak, dlse, wants_mask, *arguments = all_arguments
    mask, sinks = arguments[3:5]
    if arguments[-1] is not None:
        raise NotImplementedError(
            "quantize: 8-bit attention has no backward pass; train without it"
        )
    backward = Backward(_open(*arguments), dout, out, log_sum, peak, dlse)
    dmask = backward.ask_for_mask() if wants_mask else None
    delta = None if sinks is None else backward.ask_for_delta()
    backward.run()
    gradients = [x.tensor for x in backward.gradients]
    if dmask:
        gradients.append(dmask.tensor.to(mask.dtype))
    if delta:
        shares = (sinks.to(peak.dtype)[:, None] - peak - log_sum).exp()
        terms = shares.masked_fill(log_sum == -math.inf, 0) * delta.tensor
        gradients.append(-_sum_rows(terms.movedim(-2, 0).flatten(1)).to(sinks.dtype))
    return gradients


def _sum_rows(terms: Tensor) -> Tensor:
    if terms.is_cpu:  # NumPy's order of summing does not depend on the threads
        return torch.from_numpy(terms.contiguous().numpy().sum(1, dtype="float64"))
    return terms.sum(1, dtype=torch.float64)


@_backward.register_fake
def _(*all_arguments: Any) -> list[Tensor]:
    wants_mask, q, k, v, mask, sinks = all_arguments[5:11]
    return common.empty_gradients(q, k, v, *[mask] * wants_mask, *[sinks] * (sinks is not None))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.options = inputs[8:]


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved, wants_mask = ctx.saved_tensors, ctx.needs_input_grad[3]
    found = _backward(dout, *saved[:3], dlse, wants_mask, *saved[3:], *ctx.options)
    dmask, dsinks = found[3] if wants_mask else None, found[-1] if ctx.needs_input_grad[4] else None
    return *found[:3], dmask, dsinks, *[None] * (len(ctx.needs_input_grad) - 5)


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(common.refuse_second_derivative)
