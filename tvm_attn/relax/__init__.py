"""Attention in Relax modules, on these kernels."""

from tvm_attn.relax.exported import convert_sdpa, from_exported_program
from tvm_attn.relax.transform import FuseAttention
from tvm_attn.runtime.report import Report

__all__ = ["FuseAttention", "Report", "convert_sdpa", "from_exported_program"]
