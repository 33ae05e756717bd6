"""Compiled attention kernels for NumPy, PyTorch and Hugging Face."""

from tvm_attn.ops.activation import bias_activation
from tvm_attn.ops.decode import decode, decode_shared_prefix
from tvm_attn.ops.forward import attention, varlen_attention
from tvm_attn.ops.heads import apply_rotary, split_qkv, write_cache
from tvm_attn.ops.merge import merge_states
from tvm_attn.ops.padding import remove_padding, restore_padding
from tvm_attn.ops.quantized import calibrate, dequantize, quantize, quantized_attention
from tvm_attn.ops.step import decode_step
from tvm_attn.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "apply_rotary",
    "attention",
    "bias_activation",
    "calibrate",
    "decode",
    "decode_shared_prefix",
    "decode_step",
    "dequantize",
    "get_num_threads",
    "merge_states",
    "quantize",
    "quantized_attention",
    "remove_padding",
    "restore_padding",
    "set_num_threads",
    "split_qkv",
    "varlen_attention",
    "write_cache",
]
