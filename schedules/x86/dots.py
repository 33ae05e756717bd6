"""The instructions that sum a few products into each lane, as tensor intrinsics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules.x86 import amx
from tvm_attn.schedules.x86.vectors import as_vector, constant, pinned
from tvm_attn.spec import INTEGER_FAMILIES, KernelSpec, on_x86
from tvm_attn.tiers import TIERS

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Dot:
    """Each lane adds `depth` entries of its own times as many that all lanes share."""

    own: str
    shared: str
    depth: int
    lanes: int
    is_modelled: bool
    depths: int = 1  # Above 1, a tile instruction takes so many dots at once.

    @property
    def sums(self) -> str:
        return "float32" if self.own == "uint16" else "int32"

    def describe(self, shared: Buffer, own: Buffer, sums: Buffer) -> None:
        widen = ELEMENTS["bfloat16" if self.sums == "float32" else "int32"].widen
        with ir.block("update", self.lanes, self.depth, reduces=True) as (i, n):
            ir.assign(sums[i], sums[i] + widen(shared[n]) * widen(own[i, n]))

    def implement(self, shared: Buffer, own: Buffer, sums: Buffer) -> None:
        word = tirx.reinterpret("int32", shared[ir.span(0, self.depth)])
        entries = own[ir.index(0), ir.span(0, self.lanes * self.depth)]
        words = tirx.reinterpret(f"int32x{self.lanes}", entries), tirx.Broadcast(word, self.lanes)
        old = sums[ir.span(0, self.lanes)]
        ir.assign(old, self.add(old, *words))

    def add(self, old: Expr, own: Expr, shared: Expr) -> Expr:
        """Both factors come as vectors of int32."""
        result = f"{self.sums}x{self.lanes}"
        if self.sums == "float32":  # The wrapper, or a model of it, comes from an `.ll` file.
            return tirx.call_pure_extern(result, "tvm_attn_bf16_dot", old, shared, own)
        if self.is_modelled:
            pairs = zip(
                self._entries(own, self.own), self._entries(shared, self.shared), strict=True
            )
            return sum((a * b for a, b in pairs), old)
        entries = f"{self.shared}x{self.lanes * self.depth}"
        own, shared = tirx.reinterpret(entries, own), tirx.reinterpret(entries, shared)
        if self.depth == 4:  # `vpdpbusd` takes the unsigned bytes first, and does not saturate.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return tirx.call_llvm_pure_intrin(result, name, old, own, shared)
        name = f"llvm.x86.{_PMADDWD[self.lanes]}"  # With VNNI, LLVM fuses it with the sum.
        return old + tirx.call_llvm_pure_intrin(result, name, own, shared)

    def _entries(self, words: Expr, dtype: str) -> list[Expr]:
        bits = 32 // self.depth
        lanes = self.lanes
        parts = (words >> tirx.Broadcast(n * bits, lanes) for n in range(self.depth))
        return [x.astype(f"{dtype}x{lanes}").astype(f"int32x{lanes}") for x in parts]


def dot_for(spec: KernelSpec) -> Dot | None:
    tier = TIERS[spec.target]
    lanes = tier.vector_bytes // 4
    is_modelled = spec.modelled or not on_x86()
    depths = amx.ROWS if tier.tiles else 1
    dot = functools.partial(Dot, lanes=lanes, is_modelled=is_modelled, depths=depths)
    if spec.family in INTEGER_FAMILIES:
        # `vpmaddubsw` would take bytes on any tier, but it saturates.
        if tier.byte_dot:
            return dot(own="uint8", shared="int8", depth=4)
        return dot(own="int16", shared="int16", depth=2)
    if spec.has_integer_cache:
        return dot(own="int16", shared="int16", depth=2)
    if tier.bf16_dot and spec.dtype == "bfloat16":
        return dot(own="uint16", shared="uint16", depth=2)
    return None


def add_words(spec: KernelSpec, sums: Expr, a: Expr, b: Expr) -> Expr:
    """Returns the sums plus, in each lane, the products of the two int16 of a and of b there."""
    dot = Dot("int16", "int16", 2, sums.ty.dtype.lanes, spec.modelled or not on_x86())
    return pinned(dot.add(sums, as_vector("int32", a), as_vector("int32", b)))


def add_small_bytes(spec: KernelSpec, sums: Expr, terms: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Returns the sums plus each lane's products of uint8 and int8, for up to 8 pairs of vectors.

    The unsigned bytes have to be below 16, so that no 16-bit sum saturates.
    """
    lanes = sums.ty.dtype.lanes
    is_modelled = spec.modelled or spec.target == "generic"
    if is_modelled or TIERS[spec.target].byte_dot:
        dot = Dot("uint8", "int8", 4, lanes, is_modelled)
        for pair in terms:
            sums = dot.add(sums, *(as_vector("int32", x) for x in pair))
        return sums
    name = f"llvm.x86.{_PMADDUBSW[lanes]}"
    first, *others = (
        tirx.call_llvm_pure_intrin(
            f"int16x{2 * lanes}", name, *(as_vector("int8", x) for x in pair)
        )
        for pair in terms
    )
    return add_words(spec, sums, sum(others, first), constant(1, "int16", 2 * lanes))


@functools.cache
def intrinsic(dot: Dot) -> str:
    """Registers the dot as a tensor intrinsic, and returns the name that `tensorize` takes."""
    name = f"tvm_attn.{dot}"
    s_tir.TensorIntrin.register(
        name, _function(dot, dot.describe), _function(dot, dot.implement), override=True
    )
    return name


def _function(dot: Dot, emit: Callable[[Buffer, Buffer, Buffer], None]) -> tirx.PrimFunc:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        shared, own, sums = (
            T.match_buffer(
                T.arg(name, T.handle()),
                [ir.index(n) for n in shape],
                dtype,
                elem_offset=tirx.Var("offset", "int64"),
                scope=scope,
                align=1,
                offset_factor=1,
                layout=None,
            )
            for name, shape, dtype, scope in (
                ("shared", (dot.depth,), dot.shared, "global"),
                ("own", (dot.lanes, dot.depth), dot.own, "global"),
                ("sums", (dot.lanes,), dot.sums, "local"),
            )
        )
        with T.sblock("root"):
            T.reads(sums[0 : dot.lanes], shared[0 : dot.depth], own[0 : dot.lanes, 0 : dot.depth])
            T.writes(sums[0 : dot.lanes])
            emit(shared, own, sums)
    return builder.get()
