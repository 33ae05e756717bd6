"""Dropout under `torch.compile`.

Other compiled attention calls PyTorch's fused operators, and so follows the switch as it runs.
Dropout has no such operator, so a graph holds `tvm_attn::forward` in place of the written scores.
It does so at any length, or a static and a dynamic graph of one function would differ in pattern.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from tvm_attn.ops.autograd.attention import forward_operator
from tvm_attn.ops.lookup import MissingKernel, find_kernel, target_of
from tvm_attn.runtime.tensors import dtype_name
from tvm_attn.spec import FLOAT_DTYPES, MAX_HEAD_DIM
from tvm_attn.torch.switch.choice import Left, count_taken
from tvm_attn.torch.switch.unfused import inputs_of

_TAG = "+tvm_attn"
# An assignment to a setting holds for one thread, while its default holds for all.
_SETTING = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
_DEFAULT = _SETTING.env_value_default
_has_changed_a_graph = False


def start() -> None:
    """Keeps the graphs that are compiled from here on apart from others, in the caches on disk."""
    _SETTING.env_value_default = (_DEFAULT if isinstance(_DEFAULT, str) else "") + _TAG
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()


def stop() -> None:
    global _has_changed_a_graph
    _SETTING.env_value_default = _DEFAULT
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()
    if _has_changed_a_graph:
        _has_changed_a_graph = False
        torch.compiler.reset()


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
    global _has_changed_a_graph
    if not _is_plain_compilation(query, key, value, attn_mask):
        raise Left("a tracer or a tensor subclass expects PyTorch's dropout")
    _require_kernels(query, value, attn_mask)
    inputs, shape = inputs_of(query, key, value, attn_mask, is_causal, scale, enable_gqa, dropout_p)
    _has_changed_a_graph = True
    out, _, _ = forward_operator(*inputs._replace(seed=_counted(inputs.seed)))
    return out.view(shape)


def _is_plain_compilation(*tensors: Tensor | None) -> bool:
    """An exported program has to run anywhere, and the operator has only plain gradients."""
    return (
        torch.compiler.is_compiling()
        and _TAG in torch.compiler.config.cache_key_tag  # The program may have assigned its own.
        and not torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and all(x is None or type(x) in (FakeTensor, FunctionalTensor) for x in tensors)
    )


def _require_kernels(q: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """A graph cannot go back to PyTorch as it runs, so its kernels have to exist now."""
    dtype, mask_dtype = (x if x is None else dtype_name(x.dtype) for x in (q, mask))
    dims = int(q.shape[-1]), int(v.shape[-1])
    if dtype not in FLOAT_DTYPES or max(dims) > MAX_HEAD_DIM:
        raise Left("the kernels do not take this dtype or head size")
    try:
        for op in ("attention", "attention_backward"):
            find_kernel(op, dtype, dims, mask_dtype, False, target_of(None), dropout=True)
    except (MissingKernel, OSError) as error:
        raise Left(error) from None


@torch.library.custom_op("tvm_attn::counted", mutates_args=())
def _counted(seed: Tensor) -> Tensor:
    """The seed passes through this, since a graph drops a call whose result nothing reads."""
    count_taken()
    return seed.clone()


_counted.register_fake(torch.empty_like)
