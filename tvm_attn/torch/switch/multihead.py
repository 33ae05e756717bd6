"""The fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder` in eval mode.

It is one operator, projections included, that goes around `scaled_dot_product_attention`.
"""

from __future__ import annotations

import math

import torch
from torch import DispatchKeySet, Tensor
from torch.nn.functional import linear, pad

from tvm_attn.ops.forward import attention, varlen_attention
from tvm_attn.torch.switch.choice import Left, Stock, attempt, distinct, launch

_UNUSUAL = "the fast path got arguments that PyTorch's modules do not pass"


def attend(stock: Stock, keys: DispatchKeySet, *arguments: object) -> object:
    return attempt(_attend, *arguments) or stock(keys, *arguments)


def _attend(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None]:
    if need_weights:
        raise Left("need_weights=True asks for the probabilities")
    if not x.numel():
        raise Left("a tensor is empty")
    weights = qkv_weight, qkv_bias, out_weight, out_bias
    shapes = [(3 * width, width), (3 * width,), (width, width), (width,)]
    is_usual = [(w.shape, w.dtype) for w in weights] == [(shape, x.dtype) for shape in shapes]
    is_usual = is_usual and x.dim() == 3 and x.size(2) == width
    is_usual = is_usual and _is_like(x, key) and _is_like(x, value)
    if not is_usual or heads < 1 or width % heads:
        raise Left(_UNUSUAL)
    if x.is_nested and (mask is not None or not x.is_contiguous()):
        raise Left(_UNUSUAL)
    shown = None if mask is None else _shown(mask, mask_type, x.shape[0], heads, x.shape[1])
    if x is key is value:
        parts = linear(_tokens(x), qkv_weight, qkv_bias).chunk(3, -1)
    else:  # Autocast makes a copy of the input for each of the three.
        sources = map(_tokens, (x, key, value))
        parts = tuple(map(linear, sources, qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)) for part in parts)
    if not x.is_nested:
        return linear(_attend_dense(q, k, v, shown).flatten(-2), out_weight, out_bias), None
    sizes = x._nested_tensor_size()
    offsets = pad(sizes[:, 0].cumsum(0), (1, 0))
    out = launch(varlen_attention, q, k, v, offsets, offsets, out=q.new_empty(q.shape))
    buffer = linear(out.flatten(-2), out_weight, out_bias).flatten()
    strides = x._nested_tensor_strides()
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets[:-1] * width), None


def _is_like(x: Tensor, other: Tensor) -> bool:
    if other is x:
        return True
    if (other.dtype, other.is_nested) != (x.dtype, x.is_nested):
        return False
    if not x.is_nested:
        return other.shape == x.shape
    return other.is_contiguous() and other._nested_tensor_size().equal(x._nested_tensor_size())


def _tokens(x: Tensor) -> Tensor:
    return x.values()[: x.numel()].view(-1, x.size(2)) if x.is_nested else x


def _attend_dense(q: Tensor, k: Tensor, v: Tensor, shown: Tensor | None) -> Tensor:
    out = launch(attention, q, k, v, mask=shown, layout="blhd", out=q.new_empty(q.shape))
    if shown is not None and not (sees_a_key := shown.any(-1, keepdim=True)).all():
        out.masked_fill_(~sees_a_key.transpose(1, 2), math.nan)  # That is the fast path's result.
    return out


def _shown(mask: Tensor, mask_type: int | None, batch: int, heads: int, length: int) -> Tensor:
    """The fast path adds nothing to the scores: any value but 0 hides its pair."""
    shapes = {0: (length, length), 1: (batch, length), 2: (batch, heads, length, length)}
    if mask_type is None or mask.shape != shapes.get(mask_type):
        raise Left(_UNUSUAL)
    shown = distinct(mask).logical_not()
    if mask_type == 2:
        return shown
    return shown[:, None, None] if mask_type else shown[None, None]
