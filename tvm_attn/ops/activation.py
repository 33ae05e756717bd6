"""`bias_activation`."""

from __future__ import annotations

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import as_rows, operand, run_rows
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import device_of
from tvm_attn.ops.projection import PROJECTED, Projection
from tvm_attn.ops.results import finish, make_output
from tvm_attn.parameters import ACTIVATIONS
from tvm_attn.spec import real_of


def bias_activation(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "gelu",
    gated: bool = False,
    x_scale: Tensor | None = None,
    dtype: object = None,
    out_scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x + bias)`, over the N channels of the last axis.

    Args:
        bias, x_scale: `[N]`. An int32 `x` is multiplied by the scales.
        activation: "gelu", "gelu_tanh" (its tanh approximation) or "silu".
        gated: activate the first half of the channels, and multiply it by the second.
        dtype: of the result, if `x` is int32. By default float32.
        out_scale: makes the result int8, with this scale.
    """
    source = checks.tensor("x", x, PROJECTED)
    code = scalars.choice("activation", activation, ACTIVATIONS)
    gated = scalars.flag("gated", gated)
    if not source.shape or (gated and source.shape[-1] % 2):
        expected = "an even number of channels, to gate" if source.shape else "an axis of channels"
        raise ValueError(f"x: got shape {source.shape}, expected {expected}")
    inputs = {"x": source}
    *leading, channels = source.shape
    shape = (*leading, channels // 2 if gated else channels)
    projection = Projection(inputs, "x", source.shape[-1:], x_scale, bias, "bias")
    result_dtype = scalars.result_dtype(dtype, source.dtype)
    if out_scale is not None:
        out_scale = scalars.output_scale(out_scale, result_dtype)
        result_dtype = "int8"
    result, written = make_output(out, source, shape, result_dtype, inputs, as_one_block=True)
    if 0 not in shape:
        rows, target = as_rows(source), as_rows(written)
        arguments = {
            "x": operand(rows, 1),
            "out": operand(target, 1),
            "x_scale": operand(projection.scale, 0),
            "bias": operand(projection.bias, 0),
            "rows": target.shape[0],
            "width": target.shape[1],
            "activation": code,
            "gated": gated,
            "out_scale": out_scale or 1.0,
        }
        elements = rows.shape[0] * rows.shape[1]
        run_rows("activation", real_of(result_dtype), device_of(inputs), elements, arguments)
    return finish(out, result, written, source, inputs)
