"""Compiled attention kernels for NumPy, PyTorch and Hugging Face."""

from tvm_attn import mods
from tvm_attn.mods import and_masks, or_masks
from tvm_attn.ops.activation import bias_activation
from tvm_attn.ops.append import write_cache
from tvm_attn.ops.backward import attention_backward, varlen_attention_backward
from tvm_attn.ops.block_mask import BlockMask, create_block_mask
from tvm_attn.ops.copy_slots import copy_slots
from tvm_attn.ops.decode import decode, decode_shared_prefix
from tvm_attn.ops.flex import flex_attention
from tvm_attn.ops.forward import attention, varlen_attention
from tvm_attn.ops.heads import apply_rotary, split_qkv
from tvm_attn.ops.layer import (
    Projections,
    multi_head_attention,
    multi_head_attention_backward,
    project_kv,
    projected_attention,
    projected_attention_backward,
)
from tvm_attn.ops.lookup import load
from tvm_attn.ops.merge import merge_states
from tvm_attn.ops.padding import remove_padding, restore_padding
from tvm_attn.ops.paged import paged_attention
from tvm_attn.ops.probabilities import attention_probabilities
from tvm_attn.ops.quantized import calibrate, dequantize, quantize, quantized_attention
from tvm_attn.ops.step import decode_step
from tvm_attn.runtime.device import synchronize
from tvm_attn.runtime.threads import get_num_threads, set_num_threads
from tvm_attn.tracing.values import capture

__version__ = "0.2.0.dev0"
__all__ = [
    "BlockMask",
    "Projections",
    "and_masks",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_probabilities",
    "bias_activation",
    "calibrate",
    "capture",
    "copy_slots",
    "create_block_mask",
    "decode",
    "decode_shared_prefix",
    "decode_step",
    "dequantize",
    "flex_attention",
    "get_num_threads",
    "load",
    "merge_states",
    "mods",
    "multi_head_attention",
    "multi_head_attention_backward",
    "or_masks",
    "paged_attention",
    "project_kv",
    "projected_attention",
    "projected_attention_backward",
    "quantize",
    "quantized_attention",
    "remove_padding",
    "restore_padding",
    "set_num_threads",
    "split_qkv",
    "synchronize",
    "varlen_attention",
    "varlen_attention_backward",
    "write_cache",
]
