"""`flex_attention`."""

from __future__ import annotations

from typing import Any

from tvm_attn.ops import scalars
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.dispatch import autograd_for, uncompiled
from tvm_attn.ops.flex_call import flex_call
from tvm_attn.ops.forward import run_for_caller
from tvm_attn.ops.options import Options
from tvm_attn.tracing.trace import ModFunction
from tvm_attn.tracing.values import is_compiled


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    score_mod: ModFunction | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    partition_size: int | None = None,
    return_lse: bool = False,
    enable_gqa: bool = True,
    out: Tensor | None = None,
) -> Any:
    """`attention`, with functions of your own compiled into the kernel.

    Args:
        k, v: their batch may be any divisor of q's. Neighbouring sequences then share them.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives a pair's logit.
        block_mask: from `create_block_mask`, here or in PyTorch.
        partition_size: the fewest keys in a split of split-KV, which few queries use by default.
        enable_gqa: for callers of PyTorch's function. Grouped heads always work.
        out: a tensor to write the result into.
    """
    scalars.flag("enable_gqa", enable_gqa)
    return_lse = scalars.flag("return_lse", return_lse)
    split = scalars.partition_size(partition_size)
    options = Options(scale=scale)
    if autograd := autograd_for(q):
        q, k, v = autograd.in_one_dtype(q, k, v)
        if out is None and is_compiled():
            results = flex_in_parts(q, k, v, options, score_mod, block_mask, split)
            return autograd.joined(results, return_lse)
    return _for_caller(q, k, v, options, score_mod, block_mask, split, return_lse, out)


@uncompiled
def _for_caller(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    score_mod: ModFunction | None,
    block_mask: Any,
    split: int,
    return_lse: bool,
    out: Tensor | None,
) -> Any:
    call = flex_call(q, k, v, options, score_mod, block_mask)
    if out is None and (autograd := autograd_for(*(view.tensor for view in call.inputs.values()))):
        return autograd.joined(autograd.flex_attention(call, split), return_lse)
    return run_for_caller(call, "flex_attention", return_lse, out, {"partition_size": split})


def flex_in_parts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    score_mod: ModFunction | None,
    block_mask: Any,
    split: int,
) -> Any:
    """Returns the output, the log of each row's sum and each row's maximum, for torch tensors."""

    def eagerly() -> Any:
        return _in_parts(q, k, v, options, score_mod, block_mask, split)

    if not is_compiled():
        return eagerly()
    from tvm_attn.ops.autograd import flex_compiled

    return flex_compiled.attend(q, k, v, options, score_mod, block_mask, split, eagerly)


@uncompiled
def _in_parts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    score_mod: ModFunction | None,
    block_mask: Any,
    split: int,
) -> Any:
    if autograd := autograd_for(q, k, v):  # The tensors of `torch.func` cannot even be opened.
        autograd.refuse_other_derivatives()
    call = flex_call(q, k, v, options, score_mod, block_mask)
    if autograd := autograd_for(*(view.tensor for view in call.inputs.values())):
        return autograd.flex_attention(call, split)
    return tuple(x.tensor for x in call.run_in_parts("flex_attention", {"partition_size": split}))
