"""`attention` and `varlen_attention` as the operators `tvm_attn::forward` and `::backward`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvm_attn.ops import scalars
from tvm_attn.ops.autograd import common
from tvm_attn.ops.autograd.common import Context, Results
from tvm_attn.ops.autograd.seed import draw_seed
from tvm_attn.ops.backward import Backward
from tvm_attn.ops.call import Call, packed_call, strided_call
from tvm_attn.ops.options import Options

_LARGEST_SIDE = 2**62  # A window's side has to fit the dispatcher's integers.


class Inputs(NamedTuple):
    """The inputs of both operators, in the order of `_SCHEMA`. The dispatcher takes no objects."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seed: Tensor | None
    causal: bool
    left: int | None
    right: int | None
    align: str | None
    scale: float | None
    softcap: float | None
    dropout_p: float
    layout: str
    quantize: str | None


_TENSORS = "q", "k", "v", "mask", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seed"
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seed, bool causal, SymInt? left, SymInt? right, str? align, "
    "float? scale, float? softcap, float dropout_p, str layout, str? quantize"
)


def attention(
    q: object,
    k: object,
    v: object,
    options: Options,
    return_lse: bool,
    *,
    mask: object = None,
    sinks: object = None,
    cu_seqlens_q: object = None,
    cu_seqlens_k: object = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Calls the operator, which is `varlen_attention` if there are offsets.

    Only what the dispatcher would refuse less clearly is checked here. The operator does the rest.
    """
    common.refuse_forward_mode()
    query, key, value = common.in_one_dtype(_required("q", q), _required("k", k), _required("v", v))
    scalars.band(options.causal, options.window, options.align, None)
    scalars.choice("layout", options.layout, scalars.LAYOUTS)
    if options.quantize is not None:
        scalars.choice("quantize", options.quantize, ("int8",))
    left, right = options.window or (None, None)
    dropout_p = scalars.dropout(options.dropout_p, options.seed)
    inputs = Inputs(
        q=query,
        k=key,
        v=value,
        mask=common.as_tensor("mask", mask),
        sinks=common.as_tensor("sinks", sinks),
        cu_seqlens_q=common.as_tensor("cu_seqlens_q", cu_seqlens_q),
        cu_seqlens_k=common.as_tensor("cu_seqlens_k", cu_seqlens_k),
        causal=bool(options.causal),
        left=None if left is None else min(int(left), _LARGEST_SIDE),
        right=None if right is None else min(int(right), _LARGEST_SIDE),
        align=options.align,
        scale=common.number("scale", options.scale),
        softcap=common.number("softcap", options.softcap),
        dropout_p=dropout_p,
        seed=_seed(options.seed, query) if dropout_p else None,
        layout=options.layout,
        quantize=options.quantize,
    )
    run: Callable[..., Results] = forward_operator
    if torch._C._are_functorch_transforms_active():
        from tvm_attn.ops.autograd.transformed import forward as run
    return common.joined(run(*inputs), scalars.flag("return_lse", return_lse))


def _required(name: str, value: object) -> Tensor:
    if value is None:
        raise TypeError(f"{name}: got None, expected a tensor")
    return common.as_tensor(name, value)


def _seed(given: int | None, q: Tensor) -> Tensor:
    """Returns the seed of dropout as a tensor, so that a compiled graph can draw a new one."""
    if given is not None:
        return torch.tensor(scalars.seed(given), device="cpu")
    # A CUDA graph would keep a seed from the CPU, and compiled code may be captured at any time.
    if q.is_cuda and (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()):
        return draw_seed(q.device)
    return draw_seed()


def _open(inputs: Inputs) -> Call:
    common.refuse_forward_mode()
    options = Options(
        causal=inputs.causal,
        window=(inputs.left, inputs.right),
        align=inputs.align,
        scale=inputs.scale,
        softcap=inputs.softcap,
        dropout_p=inputs.dropout_p,
        layout=inputs.layout,
        quantize=inputs.quantize,
    )
    if inputs.seed is not None and inputs.seed.is_cuda:
        options.drawn_seed = inputs.seed
    elif inputs.seed is not None:
        options.seed = int(inputs.seed)
    q, k, v = inputs.q, inputs.k, inputs.v
    if inputs.cu_seqlens_q is None:
        return strided_call(q, k, v, options, inputs.mask, inputs.sinks)
    return packed_call(q, k, v, inputs.cu_seqlens_q, inputs.cu_seqlens_k, options, inputs.sinks)


def run_forward(*values: Any) -> Results:
    call = _open(Inputs(*values))
    out, log_sum, row_max = call.run_in_parts(call.forward_op())
    return out.tensor, log_sum.tensor, row_max.tensor


forward_operator = torch.library.custom_op(
    "tvm_attn::forward",
    run_forward,
    mutates_args=(),
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)


@forward_operator.register_fake
def _(*values: Any) -> Results:
    inputs = Inputs(*values)
    has_tokens_first = inputs.cu_seqlens_q is not None or inputs.layout == "blhd"
    by_head = inputs.q.transpose(-3, -2) if has_tokens_first else inputs.q
    return common.empty_results(inputs.q, inputs.v, by_head.shape[:-1])


def run_backward(
    dout: Tensor,
    out: Tensor,
    log_sum: Tensor,
    row_max: Tensor,
    dlse: Tensor,
    wants_mask: bool,
    *values: Any,
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k, v, the mask and the sinks. One that is not wanted is empty.

    Batched gradients loop over this operator, which PyTorch does only for a fixed set of results.
    """
    inputs = Inputs(*values)
    if inputs.quantize is not None:
        raise NotImplementedError(
            "quantize: 8-bit attention has no backward pass; train without it"
        )
    backward = Backward(_open(inputs), dout, out, log_sum, row_max, dlse)
    dmask = backward.ask_for_mask() if wants_mask else None
    delta = None if inputs.sinks is None else backward.ask_for_delta()
    backward.run()
    dq, dk, dv = (x.tensor for x in backward.gradients)
    of_mask, of_sinks = dq.new_empty(0), dq.new_empty(0)
    if dmask and inputs.mask is not None:
        of_mask = dmask.tensor.to(inputs.mask.dtype)
    if delta and inputs.sinks is not None:
        of_sinks = _sink_gradient(inputs.sinks, log_sum, row_max, delta.tensor)
    return dq, dk, dv, of_mask, of_sinks


def _sink_gradient(sinks: Tensor, log_sum: Tensor, row_max: Tensor, delta: Tensor) -> Tensor:
    """A sink has no value, so each row adds minus its delta, times the sink's probability."""
    probabilities = (sinks.to(row_max.dtype)[:, None] - row_max - log_sum).exp()
    terms = probabilities.masked_fill(log_sum == -math.inf, 0) * delta
    by_head = terms.movedim(-2, 0).flatten(1)
    if by_head.is_cpu:  # NumPy's order of summing does not depend on the threads.
        total = torch.from_numpy(by_head.contiguous().numpy().sum(1, dtype="float64"))
    else:
        total = by_head.sum(1, dtype=torch.float64)
    return -total.to(sinks.dtype)


backward_operator = torch.library.custom_op(
    "tvm_attn::backward",
    run_backward,
    mutates_args=(),
    schema="(Tensor dout, Tensor out, Tensor log_sum, Tensor peak, Tensor dlse, bool wants_mask, "
    f"{_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


@backward_operator.register_fake
def _(
    dout: Tensor,
    out: Tensor,
    log_sum: Tensor,
    row_max: Tensor,
    dlse: Tensor,
    wants_mask: bool,
    *values: Any,
) -> tuple[Tensor, ...]:
    inputs = Inputs(*values)
    sources = inputs.q, inputs.k, inputs.v, inputs.mask if wants_mask else None, inputs.sinks
    return tuple(inputs.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in sources)


def save(ctx: Context, inputs: tuple[Any, ...], output: Results) -> None:
    *_, row_max = output
    ctx.mark_non_differentiable(row_max)
    ctx.options = Inputs(*inputs)._asdict()
    ctx.save_for_backward(*output, *(ctx.options.pop(name) for name in _TENSORS))


def differentiate(ctx: Context, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, log_sum, row_max, *tensors = ctx.saved_tensors
    inputs = Inputs(*tensors, **ctx.options)
    is_wanted = dict(zip(Inputs._fields, ctx.needs_input_grad, strict=True))
    run: Callable[..., tuple[Tensor, ...]] = backward_operator
    if torch._C._are_functorch_transforms_active():
        from tvm_attn.ops.autograd.transformed import backward as run
    found = run(dout, out, log_sum, row_max, dlse, is_wanted["mask"], *inputs)
    gradients = dict(zip(_TENSORS, found, strict=False))
    return tuple(gradients.get(name) if is_wanted[name] else None for name in Inputs._fields)


forward_operator.register_autograd(differentiate, setup_context=save)
backward_operator.register_autograd(common.refuse_second_derivative)
