"""Relax modules on these kernels: compiled whole, or in TVM's own pipeline."""

from tvm_attn.relax.compilation import compile
from tvm_attn.relax.exported import convert_sdpa, from_exported_program
from tvm_attn.relax.paged.cache import PagedKVCache
from tvm_attn.relax.transform import FuseAttention
from tvm_attn.runtime.report import Report

__all__ = [
    "FuseAttention",
    "PagedKVCache",
    "Report",
    "compile",
    "convert_sdpa",
    "from_exported_program",
]
