"""Drop-ins for PyTorch's attention functions. Importing this defines the `tvm_attn::` operators."""

from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from tvm_attn.ops import autograd  # noqa: F401
from tvm_attn.torch.conventions import attend, autocast
from tvm_attn.torch.flex import create_block_mask, flex_attention
from tvm_attn.torch.quantized import qscaled_dot_product
from tvm_attn.torch.sdpa import scaled_dot_product_attention
from tvm_attn.torch.switch import Switch, enable

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "Switch",
    "and_masks",
    "attend",
    "autocast",
    "create_block_mask",
    "create_mask",
    "enable",
    "flex_attention",
    "noop_mask",
    "or_masks",
    "qscaled_dot_product",
    "scaled_dot_product_attention",
]
