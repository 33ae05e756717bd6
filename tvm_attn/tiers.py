"""The table of x86 tiers, which the runtime and the compiler share."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tier:
    """A class of CPUs that share one build of a kernel."""

    name: str
    # A kernel whose products this tier does not speed up takes the code and the tuning records of
    # the tier that it falls back to.
    falls_back_to: str | None
    speeds_up: tuple[str, ...]  # of "float", "bfloat16", "int16" and "int8"
    cpu_flags: str  # all that LLVM may use beyond the fallback's, as Linux names it
    llvm_cpu: str
    vector_bytes: int
    vector_registers: int
    llvm_features: tuple[str, ...] = ()
    byte_dot: bool = False  # vpdpbusd and vpdpwssd
    bf16_dot: bool = False  # vdpbf16ps
    tiles: bool = False  # AMX


_GENERIC = Tier(
    name="generic",
    falls_back_to=None,
    speeds_up=("float", "bfloat16", "int16", "int8"),
    cpu_flags="",
    llvm_cpu="x86-64",
    vector_bytes=16,
    vector_registers=16,
)
_AVX2 = replace(
    _GENERIC,
    name="avx2",
    falls_back_to="generic",
    cpu_flags="ssse3 sse4_1 sse4_2 popcnt avx avx2 fma f16c bmi1 bmi2 abm movbe",
    llvm_cpu="x86-64-v3",
    vector_bytes=32,
)
# Unless it is told that `vpdpwssd` is fast, LLVM splits it into a product and a sum again.
_FAST_WORD_DOT = "+fast-dpwssd"
_AVX2_VNNI = replace(
    _AVX2,
    name="avx2_vnni",
    falls_back_to="avx2",
    speeds_up=("int16", "int8"),
    cpu_flags="avx_vnni",
    llvm_features=("+avxvnni", _FAST_WORD_DOT),
    byte_dot=True,
)
_AVX512 = replace(
    _AVX2,
    name="avx512",
    falls_back_to="avx2",
    cpu_flags="avx512f avx512bw avx512cd avx512dq avx512vl",
    llvm_cpu="x86-64-v4",
    llvm_features=("-prefer-256-bit",),
    vector_bytes=64,
    vector_registers=32,
)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512_vnni",
    falls_back_to="avx512",
    speeds_up=("int16", "int8"),
    cpu_flags="avx512_vnni",
    llvm_features=(*_AVX512.llvm_features, "+avx512vnni", _FAST_WORD_DOT),
    byte_dot=True,
)
_AVX512_BF16 = replace(
    _AVX512_VNNI,
    name="avx512_bf16",
    falls_back_to="avx512_vnni",
    speeds_up=("bfloat16",),
    cpu_flags="avx512_bf16",
    llvm_features=(*_AVX512.llvm_features, "+avx512bf16"),
    bf16_dot=True,
)
_AMX = replace(
    _AVX512_BF16,
    name="amx",
    falls_back_to="avx512_bf16",
    speeds_up=("bfloat16", "int8"),
    cpu_flags="amx_tile amx_bf16 amx_int8",
    llvm_features=(*_AVX512_BF16.llvm_features, "+amx-bf16", "+amx-int8"),
    tiles=True,
)

# The lowest tier comes first. A CPU that runs a tier also runs those that it falls back to.
TIERS = {
    x.name: x for x in (_GENERIC, _AVX2, _AVX2_VNNI, _AVX512, _AVX512_VNNI, _AVX512_BF16, _AMX)
}


def with_fallbacks(name: str) -> list[Tier]:
    """Returns a tier and all that it falls back to, highest first."""
    tier = TIERS[name]
    return [tier, *with_fallbacks(tier.falls_back_to)] if tier.falls_back_to else [tier]


def without_tiles(name: str) -> str:
    """Returns the tier that takes this one's place where Linux refuses AMX."""
    return next(tier.name for tier in with_fallbacks(name) if not tier.tiles)


def needed_flags(name: str) -> list[str]:
    """Returns all that a CPU must have to run a tier, as Linux names it."""
    return [flag for tier in with_fallbacks(name) for flag in tier.cpu_flags.split()]


def tier_for(products: str, best: str) -> str:
    """Returns the last tier up to `best` that speeds up this kind of product."""
    return next(tier.name for tier in with_fallbacks(best) if products in tier.speeds_up)
