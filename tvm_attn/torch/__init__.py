"""Drop-ins for PyTorch's attention functions. Importing this defines the `tvm_attn::` operators."""

from tvm_attn.ops import autograd  # noqa: F401
from tvm_attn.torch.conventions import attend, autocast
from tvm_attn.torch.quantized import qscaled_dot_product
from tvm_attn.torch.sdpa import scaled_dot_product_attention
from tvm_attn.torch.switch import Switch, enable

__all__ = [
    "Switch",
    "attend",
    "autocast",
    "enable",
    "qscaled_dot_product",
    "scaled_dot_product_attention",
]
