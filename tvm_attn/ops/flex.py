"""`flex_attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm_attn.ops import scalars
from tvm_attn.ops.block_mask import open_block_mask
from tvm_attn.ops.call import strided_call
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.dispatch import autograd_for, uncompiled
from tvm_attn.ops.forward import run_for_caller
from tvm_attn.ops.mods import Mods
from tvm_attn.ops.options import Options


@uncompiled
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    partition_size: int | None = None,
    return_lse: bool = False,
    enable_gqa: bool = True,
    out: Tensor | None = None,
) -> Any:
    """`attention`, with functions of your own compiled into the kernel.

    Args:
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives a pair's logit.
        block_mask: from `create_block_mask`, here or in PyTorch.
        partition_size: the keys in each split of split-KV, which few queries use by default.
        enable_gqa: for callers of PyTorch's function. Grouped heads always work.
        out: a tensor to write the result into.
    """
    if autograd := autograd_for(q):
        q, k, v = autograd.in_one_dtype(q, k, v)
    call = strided_call(q, k, v, Options(scale=scale))
    scalars.flag("enable_gqa", enable_gqa)
    batch, heads, _, queries, keys = call.sizes
    scores = (batch, heads, queries, keys)
    call.mods = mods = Mods(call.inputs, call.real, scores, score_mod)
    if block_mask is not None:
        mods.set_mask(
            *open_block_mask(block_mask, scores, call.real, mods.is_torch, call.query.device)
        )
    partition_size = scalars.partition_size(partition_size)
    if out is None and (autograd := autograd_for(*(view.tensor for view in call.inputs.values()))):
        return autograd.flex_attention(call, partition_size, scalars.flag("return_lse", return_lse))
    return run_for_caller(
        call, "flex_attention", return_lse, out, {"partition_size": partition_size}
    )
