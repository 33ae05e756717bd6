"""`attention_probabilities`."""

from __future__ import annotations

from tvm_attn.ops.call import strided_call
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.dispatch import uncompiled
from tvm_attn.ops.memory import clear
from tvm_attn.ops.options import Options
from tvm_attn.ops.results import hand_over


@uncompiled
def attention_probabilities(
    q: Tensor,
    k: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    layout: str = "bhld",
) -> Tensor:
    """Return the softmax weights of `attention`, as `[B,H,L,S]` whatever the layout."""
    options = Options(causal, window, align, scale, softcap, layout=layout)
    call = strided_call(q, k, k, options, mask, sinks)
    _, log_sum, row_max = call.run_in_parts("attention")
    result = call.query.empty((*call.lse_shape, call.sizes.keys), call.query.dtype)
    if 0 not in result.shape:
        call.run("probabilities", clear(result).swapaxes(1, call.head_axis), log_sum, row_max)
    return hand_over(result, call.query, call.inputs)
