"""The switch, which puts these kernels behind PyTorch's own attention operators."""

from tvm_attn.torch.switch.registry import Switch, enable

__all__ = ["Switch", "enable"]
