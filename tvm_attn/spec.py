"""What the runtime and the compiler share: a kernel's identity and its calling convention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
MAX_HEAD_DIM = 1024


@dataclass(frozen=True)
class Tier:
    """A class of CPUs that share one build of a kernel."""

    name: str
    vector_bytes: int
    vector_registers: int
    bf16_dot: bool = False


# Lowest first: a CPU that runs a tier runs those before it.
TIERS = {
    tier.name: tier
    for tier in (
        Tier("generic", 16, 16),
        Tier("avx2", 32, 16),
        Tier("avx512", 64, 32),
        Tier("avx512_bf16", 64, 32, bf16_dot=True),
    )
}


@dataclass(frozen=True)
class KernelSpec:
    """All that changes a kernel's code. Sizes, strides, bounds and scales are arguments."""

    op: str  # "attention" or "varlen_attention"
    dtype: str
    head_dim: int
    value_dim: int
    target: str
    mask: str | None = None  # the mask's dtype
    softcap: bool = False
    alignment: int = 0  # bytes that every row start is a multiple of; 0 promises nothing
    modelled: bool = False  # the target's schedule in instructions that this CPU has, for tests

    @property
    def name(self) -> str:
        parts = [self.op, self.dtype, f"d{self.head_dim}"]
        parts += [f"dv{self.value_dim}"] * (self.value_dim != self.head_dim)
        parts += [f"{self.mask}_mask"] * (self.mask is not None)
        parts += ["softcap"] * self.softcap
        return "-".join([*parts, self.target, *["modelled"] * self.modelled])

    def on_lowest_tier(self) -> KernelSpec:
        """The bfloat16 instructions change no other dtype's code, so those share avx512's."""
        if self.target == "avx512_bf16" and self.dtype != "bfloat16":
            return replace(self, target="avx512")
        return self


class Parameter(NamedTuple):
    name: str
    kind: str  # "pointer", "int64" or "float64"


def _parameters(kind: str, names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, kind) for name in names.split())


# A kernel is a tvm-ffi packed function of scalars and pointers. Every kernel starts with these:
# `workspace` is 64-byte aligned and holds `threads` times the kernel's SCRATCH_SYMBOL bytes, and
# `status` is an int64 that the caller zeroes and the kernel sets when it refuses its input.
COMMON_PARAMETERS = (*_parameters("int64", "threads"), *_parameters("pointer", "workspace status"))
ENTRY_SYMBOL = "__tvm_ffi_main"
SCRATCH_SYMBOL = "tvm_attn_scratch_bytes"
STATUS_BAD_OFFSETS = 1

# Strides count elements, and the last axis of q, k, v, out and lse is dense. `lse` and `sinks`
# (float64) may be null. Packed operands have a batch stride of 0 and dense offsets of 4 or 8 bytes
# each, and `queries` and `keys` then count all tokens. Position p sees keys p - left to p + right.
FORWARD_PARAMETERS = (
    *_parameters("pointer", "q k v out lse mask sinks q_offsets k_offsets"),
    *_parameters("int64", "q_offset_bytes k_offset_bytes batch heads kv_heads queries keys"),
    *_parameters("int64", "q_batch q_head q_token k_batch k_head k_token v_batch v_head v_token"),
    *_parameters("int64", "out_batch out_head out_token lse_batch lse_head"),
    *_parameters("int64", "mask_batch mask_head mask_query mask_key left right bottom_right"),
    *_parameters("float64", "scale softcap"),
)
UNBOUNDED = 2**60  # a `left` or `right` that hides nothing and overflows nothing
