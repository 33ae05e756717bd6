"""Attention in Relax modules, on these kernels."""

from tvm_attn.relax.exported import convert_sdpa, from_exported_program
from tvm_attn.relax.fusion import Report
from tvm_attn.relax.transform import FuseAttention

__all__ = ["FuseAttention", "Report", "convert_sdpa", "from_exported_program"]
