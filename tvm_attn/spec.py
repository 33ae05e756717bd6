"""A kernel's identity, which the runtime and the compiler share."""

from __future__ import annotations

import platform
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from tvm_attn.tiers import TIERS, tier_for, without_tiles

FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
FLOAT8 = "float8_e4m3fn"
INT4 = "int4"  # Such a cache is an array of uint8, with two columns in each.
INT4_GROUPS = 4  # A 4-bit row has so many scales,
INT4_MULTIPLE = 32  # and its width is a multiple of this.
INTEGER_CACHES = ("int8", INT4)
SCALED_DTYPES = (*INTEGER_CACHES, FLOAT8)  # A cache of such a dtype has scales.
# A computed scale maps the largest magnitude to this. In 4 bits, that is half a step beyond the
# outermost level.
HIGHEST_LEVELS = {"int8": 127, FLOAT8: 448, INT4: 8}
CACHE_DTYPES = (*FLOAT_DTYPES, *SCALED_DTYPES)
INDICES = ("int32", "int64")
# In a mod, "float" is the dtype of the kernel's sums, and "double" is float64.
FLOAT_KINDS = ("float", "double")
ITEM_BYTES = {"int8": 1, "uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
ITEM_BYTES[FLOAT8] = 1
MAX_HEAD_DIM = 1024
NO_DIMS = (0, 0)  # the head sizes in a row kernel's spec
LINEAR_DIMS = (64, 64)  # Projections take the register tile that suits this head size.
# Kernels of one family share a schedule and tuning records. All others are in the family "rows".
_FAMILIES = {
    "attention": "forward",
    "varlen_attention": "forward",
    "flex_attention": "forward",
    "attention_backward": "backward",
    "varlen_attention_backward": "backward",
    "probabilities": "backward",
    "linear": "backward",
    "decode": "decode",
    "paged_attention": "decode",
    "quantized_attention": "quantized",
    "dynamic_attention": "dynamic",
}
# The operator that is tuned on behalf of each family.
_PLAIN_OPS = {
    "forward": "attention",
    "backward": "attention_backward",
    "decode": "decode",
    "rows": "rotary",
}
INTEGER_FAMILIES = ("quantized", "dynamic")
CUDA_TARGETS = {"cuda-sm80": "sm_80", "cuda-sm90": "sm_90a"}
TARGETS = (*TIERS, *CUDA_TARGETS)


def on_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def real_of(dtype: str) -> str:
    """Returns the dtype in which a kernel on tensors of this dtype keeps its sums."""
    return "float64" if dtype == "float64" else "float32"


def cached_bytes(dtype: str, width: int) -> int:
    """Returns the bytes of a cache's row, without its scales."""
    return width // 2 if dtype == INT4 else width * ITEM_BYTES[dtype]


def code_tier(tier: str, family: str, dtype: str) -> str:
    """Returns the tier whose code and tuning records a kernel uses on `tier`.

    That is a lower one if the kernel has no use for this tier's dot instructions.
    """
    if tier not in TIERS:
        return tier
    if family in INTEGER_FAMILIES:
        return tier_for("int8", tier)
    takes_pairs = family in ("forward", "backward") and dtype == "bfloat16"
    return tier_for("bfloat16" if takes_pairs else "float", tier)


class Instruction(NamedTuple):
    """One operation of a traced mod. The mod's numbers and tensors are arguments of the call."""

    op: str
    kind: str  # of its result: "bool", "int" or one of FLOAT_KINDS
    operands: tuple[int, ...]  # the places of earlier instructions
    dtype: str = ""  # of the tensor that it loads from, or that it rounds to


Program = tuple[Instruction, ...]  # The last instruction gives the result.


def program_from_json(instructions: Iterable[Sequence[Any]]) -> Program:
    return tuple(Instruction(op, kind, tuple(x), dtype) for op, kind, x, dtype in instructions)


@dataclass(frozen=True)
class KernelSpec:
    """Everything that changes a kernel's code. Sizes, strides, windows and scales do not."""

    op: str
    # This is the dtype of K and V. A row kernel takes any dtype at run time, and names here the
    # dtype of its arithmetic.
    dtype: str
    head_dim: int  # 0 for row kernels, whose widths are arguments
    value_dim: int
    target: str
    mask: str | None = None  # the mask's dtype
    softcap: bool = False
    # Tests set this to build the target's schedule from instructions that this CPU has.
    modelled: bool = False
    dropout: bool = False
    score_mod: Program = ()
    mask_mod: Program = ()
    # This is set if q has another dtype than its 16-bit cache, and must not be rounded to it.
    mixed: bool = False
    value_dtype: str | None = None  # This is set if V's cache has another dtype than K's.

    @property
    def v_dtype(self) -> str:
        return self.value_dtype or self.dtype

    @property
    def has_integer_cache(self) -> bool:
        return self.is_cached and self.dtype in INTEGER_CACHES and self.v_dtype in INTEGER_CACHES

    @property
    def family(self) -> str:
        return _FAMILIES.get(self.op, "rows")

    @property
    def is_packed(self) -> bool:
        """Whether the queries of all sequences lie end to end."""
        return self.op.startswith("varlen") or self.op == "paged_attention"

    @property
    def is_cached(self) -> bool:
        """Whether K and V come from a KV cache."""
        return self.family == "decode"

    @property
    def has_tree(self) -> bool:
        """Whether the mask is a tree over each sequence's new tokens."""
        return self.op == "paged_attention" and self.mask is not None

    @property
    def is_cuda(self) -> bool:
        return self.target in CUDA_TARGETS

    @property
    def uses_tiles(self) -> bool:
        """Whether the kernel has AMX instructions, which Linux has to permit."""
        return self.target in TIERS and TIERS[self.target].tiles and not self.modelled

    @property
    def real(self) -> str:
        return real_of(self.dtype)

    @property
    def name(self) -> str:
        """A name that no other spec has. Stored files carry it."""
        mods = zlib.crc32(repr((self.score_mod, self.mask_mod)).encode())
        applies = {
            f"v_{self.value_dtype}": self.value_dtype,
            f"d{self.head_dim}": self.head_dim,
            f"dv{self.value_dim}": self.value_dim != self.head_dim,
            f"{self.mask}_mask": self.mask,
            "softcap": self.softcap,
            "dropout": self.dropout,
            "mixed": self.mixed,
            f"mod_{mods:08x}": self.score_mod or self.mask_mod,
            self.target: True,
            "modelled": self.modelled,
        }
        return "-".join([self.op, self.dtype, *filter(applies.__getitem__, applies)])

    def as_json(self, with_target: bool = True) -> dict[str, Any]:
        """Leaves out the fields that have their defaults, so that a new field changes no file."""
        skipped = ("modelled",) if with_target else ("modelled", "target")
        values = ((x.name, getattr(self, x.name), x.default) for x in fields(self))
        return {name: x for name, x, default in values if x != default and name not in skipped}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> KernelSpec:
        """Reads a stored spec, and raises TypeError if no kernel can have it."""
        mods: dict[str, Any] = {
            name: program_from_json(values.get(name, ())) for name in ("score_mod", "mask_mod")
        }
        # A stored spec may have an `alignment`, which never changed a kernel.
        spec = cls(**{name: x for name, x in values.items() if name != "alignment"} | mods)
        sizes = range(1) if spec.family == "rows" else range(1, MAX_HEAD_DIM + 1)
        if not (
            str(spec.op).isidentifier()
            and spec.dtype in (*CACHE_DTYPES, "uint8")
            and spec.mask in (None, "bool", *FLOAT_DTYPES)
            and spec.target in TARGETS
            and all(type(size) is int and size in sizes for size in (spec.head_dim, spec.value_dim))
            and type(spec.softcap) is type(spec.dropout) is type(spec.mixed) is bool
            and not spec.modelled
            and spec.has_possible_cache()
        ):
            raise TypeError(f"no kernel has the spec {values}")
        return spec

    def has_possible_cache(self) -> bool:
        if not self.is_cached:
            return self.value_dtype is None and self.dtype not in (INT4, FLOAT8)
        sides = (self.dtype, self.head_dim), (self.v_dtype, self.value_dim)
        return (
            self.v_dtype in CACHE_DTYPES
            and self.value_dtype != self.dtype
            and real_of(self.v_dtype) == self.real
            and not any(dtype == INT4 and width % INT4_MULTIPLE for dtype, width in sides)
        )

    def plain(self) -> KernelSpec:
        """Returns the kernel without options that is tuned on behalf of this one."""
        op = _PLAIN_OPS.get(self.family, self.op)
        dtype = "float32" if self.family == "dynamic" else self.dtype
        tier = code_tier(self.on_lowest_tier().target, self.family, dtype)
        dims = self.head_dim, self.value_dim
        return KernelSpec(op, dtype, *dims, tier, value_dtype=self.value_dtype)

    def on_lowest_tier(self) -> KernelSpec:
        """Returns the same kernel on the lowest tier that gives it the same code."""
        if (
            self.is_cached
            and self.target in TIERS
            and {self.dtype, self.v_dtype} & {*INTEGER_CACHES}
        ):
            return replace(self, target=tier_for("int16", self.target))
        # Decoding takes the forward kernel's products for many rows, unless they would round q.
        is_uniform = not (self.mixed or self.value_dtype)
        family = "forward" if self.is_cached and is_uniform else self.family
        tier = code_tier(self.target, family, self.dtype)
        if tier in TIERS and self.op in ("linear", "probabilities"):  # which multiply in float32
            tier = without_tiles(tier)
        return replace(self, target=tier)

    def with_fallback(self) -> list[KernelSpec]:
        """Returns the kernel, after the one that runs in its place if Linux refuses AMX."""
        if not self.uses_tiles:
            return [self]
        return [replace(self, target=without_tiles(self.target)).on_lowest_tier(), self]

    def tuned_as(self) -> list[KernelSpec]:
        """Returns the kernels whose tuning records shape this one.

        The file of `attention` also holds the decoding kernel, which it uses when queries are few.
        """
        if self.op in ("attention", "flex_attention") and not self.dropout:
            return [self, replace(self, op="decode").on_lowest_tier()]
        return [self]
