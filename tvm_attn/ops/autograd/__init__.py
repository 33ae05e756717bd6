"""The operators as PyTorch's own, with gradients. Only a call that needs them imports them."""

from tvm_attn.ops.autograd import cache
from tvm_attn.ops.autograd.attention import attention
from tvm_attn.ops.autograd.common import in_one_dtype, joined, refuse_other_derivatives
from tvm_attn.ops.autograd.flex import flex_attention
from tvm_attn.ops.autograd.linear import linear

__all__ = [
    "attention",
    "cache",
    "flex_attention",
    "in_one_dtype",
    "joined",
    "linear",
    "refuse_other_derivatives",
]
