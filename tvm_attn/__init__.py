"""Compiled attention kernels for NumPy, PyTorch and Hugging Face."""

from tvm_attn.ops.forward import attention, varlen_attention
from tvm_attn.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = ["attention", "get_num_threads", "set_num_threads", "varlen_attention"]
