"""`quantized_attention`, and what takes a float model there and back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import as_rows, operand, run_rows
from tvm_attn.ops.call import strided_call
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import device_of
from tvm_attn.ops.options import Options
from tvm_attn.ops.results import finish, hand_over, make_output
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import FLOAT_DTYPES, real_of

Quant = tuple[float, int]  # real = (stored - zero point) * scale

_TOP = 255
_LARGEST_ERROR = 0.25  # `calibrate` accepts this relative error on its own sample.
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def quantized_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_quant: Quant,
    k_quant: Quant,
    v_quant: Quant,
    p_quant: Quant,
    out_quant: Quant,
    mask: Tensor | None = None,
    causal: bool = False,
    align: str | None = None,
    scale: float | None = None,
    layout: str = "bhld",
    out: Tensor | None = None,
) -> Tensor:
    """`attention` from uint8 to uint8, with both products in integers.

    Each `*_quant` is `(scale, zero_point)`: a stored x stands for `(x - zero_point) * scale`. The
    normalised probabilities are quantized with `p_quant` before they meet V. `calibrate` finds all
    five.
    """
    options = Options(causal=causal, align=align, scale=scale, layout=layout)
    call = strided_call(q, k, v, options, mask, dtypes=("uint8",))
    pairs = {"q": q_quant, "k": k_quant, "v": v_quant, "p": p_quant, "out": out_quant}
    checked = {x: _checked(f"{x}_quant", pair) for x, pair in pairs.items()}
    scales = {x: quant_scale for x, (quant_scale, _) in checked.items()}
    call.scale *= scales["q"] * scales["k"]
    largest = call.scale * _TOP * _TOP * call.dims[0]
    scalars.number("the largest score that scale, q_quant and k_quant allow", largest, "float32")
    inputs = call.inputs
    shape = call.out_shape
    result, written = make_output(out, call.query, shape, "uint8", inputs)
    if out is not None and mask is not None and inputs["mask"].dtype != "bool":
        # Only the result shows that a mask is bad, and `out` has to stay as it was then.
        written = call.query.empty(shape, "uint8")
    more: Arguments = {f"{x}_zero": zero for x, (_, zero) in checked.items()}
    more |= {"p_scale": scales["p"], "out_factor": scales["p"] * scales["v"] / scales["out"]}
    if 0 not in shape and not call.run("quantized_attention", written, more=more):
        raise ValueError("mask: got NaN or a score of +inf, expected neither: uint8 has no NaN")
    return finish(out, result, written, call.query, inputs)


def quantize(x: Tensor, quant: Quant) -> Tensor:
    """Round a float tensor to the nearest uint8 levels. Ties go to even, and the ends saturate."""
    return _convert(checks.tensor("x", x, FLOAT_DTYPES), _checked("quant", quant), "uint8")


def dequantize(x: Tensor, quant: Quant, dtype: object = "float32") -> Tensor:
    """Return the real values of a uint8 tensor."""
    source = checks.tensor("x", x, ("uint8",))
    return _convert(source, _checked("quant", quant), scalars.result_dtype(dtype, "uint8"))


def calibrate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    align: str | None = None,
    scale: float | None = None,
    layout: str = "bhld",
) -> dict[str, Quant]:
    """Find `quantized_attention`'s five pairs, by their names, from a sample of float operands.

    Each pair covers zero and the whole range that its tensor has in the sample. A sample whose own
    output they get badly wrong, as they do on long rows, is refused.
    """
    call = strided_call(
        q, k, v, Options(causal=causal, align=align, scale=scale, layout=layout), mask
    )
    for name in "qkv":
        if 0 in (shape := call.inputs[name].shape):
            raise ValueError(f"{name}: got shape {shape}, expected a sample that is not empty")
    pairs = {f"{x}_quant": _covering(x, call.inputs[x].numpy()) for x in "qkv"}
    out, log_sum, _ = call.run_in_parts("attention")
    # A row's largest probability is one over its sum of weights.
    seen = log_sum.numpy()[log_sum.numpy() != -np.inf]
    pairs["p_quant"] = _covering("mask or scale", np.exp(-seen))
    pairs["out_quant"] = _covering("the result", out.numpy())
    q_levels, k_levels, v_levels = (
        quantize(x, pairs[f"{name}_quant"]) for name, x in zip("qkv", (q, k, v), strict=True)
    )
    options: dict[str, Any] = {"mask": mask, "causal": causal, "align": align, "scale": scale}
    options.update(pairs)
    result = quantized_attention(q_levels, k_levels, v_levels, **options, layout=layout)
    _require_fit(
        describe("result", result).numpy(), pairs["out_quant"], out.numpy(), call.sizes.keys
    )
    return pairs


def _require_fit(levels: np.ndarray, quant: Quant, exact: np.ndarray, keys: int) -> None:
    """Errors are summed row by row, so that a few large rows cannot hide the many small ones."""
    exact = exact.astype(np.float64)
    scale, zero = quant
    found = (levels.astype(np.float64) - zero) * scale
    error, size = (np.linalg.norm(x, axis=-1).sum() for x in (found - exact, exact))
    if error > _LARGEST_ERROR * size:
        raise ValueError(
            f"q, k, v: got a sample of {keys} keys that static scales get wrong by "
            f"{error / size:.0%} of its output, expected at most {_LARGEST_ERROR:.0%}. Small "
            "probabilities round to 0 on long rows; attention(..., quantize='int8') keeps them"
        )


def _covering(name: str, values: np.ndarray) -> Quant:
    """Returns the scale and zero point that cover zero and all these values."""
    with np.errstate(invalid="ignore"):
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if not math.isfinite(high - low):
        raise ValueError(f"{name}: got NaN or infinity, expected a finite sample")
    scale = max(float(np.float32((high - low) / _TOP)), _SMALLEST_SCALE) if high > low else 1.0
    return scale, min(round(-low / scale), _TOP)


def _checked(name: str, pair: object) -> Quant:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name}: got {pair!r}, expected a pair (scale, zero_point)")
    scale, zero = (x.item() if getattr(x, "shape", None) in ((), (1,)) else x for x in pair)
    scale = scalars.quantization_scale(f"{name}'s scale", scale)
    return float(np.float32(scale)), scalars.integer(f"{name}'s zero point", zero, 0, _TOP)


def _convert(source: View, quant: Quant, dtype: str) -> Tensor:
    scale, zero = quant
    result = source.empty(source.shape, dtype)
    if 0 not in source.shape:
        rows, target = (as_rows(x if x.shape else x.with_axis(0)) for x in (source, result))
        real = real_of(source.dtype if dtype == "uint8" else dtype)
        arguments = {
            "x": operand(rows, 1),
            "out": operand(target, 1),
            "rows": target.shape[0],
            "width": target.shape[1],
            "scale": scale,
            "zero": zero,
        }
        device = device_of({"x": source})
        if not run_rows("convert", real, device, math.prod(target.shape), arguments):
            raise ValueError("x: got NaN, expected numbers: uint8 has no NaN")
    return hand_over(result, source, {})
