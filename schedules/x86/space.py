"""The decisions of each CPU schedule: their ranges, and defaults where nothing is tuned."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm_attn.schedules.decisions import Candidates, Decisions
from tvm_attn.spec import FLOAT8, INT4, INTEGER_FAMILIES, KernelSpec, cached_bytes
from tvm_attn.tiers import TIERS

FEW_ROW_STRIP = 4  # So many rows for a KV head always take the few-row loop,
MOST_FEW_ROWS = 32  # and more than these never do.
_WIDE_ROWS = 8  # the default height of a register tile, with 32 registers
_TASK_BYTES = 320 * 1024  # a task's rows of Q and of the output should stay in L2
# A register tile is one or two by two matrix tiles, and no loop of a product is unrolled.
_TILE_CANDIDATES: Candidates = {
    "query_tile": (64, 128, 192, 256, 384, 512, 768, 1024),
    "key_tile": (64, 128, 192, 256, 384, 512),
    "vectors": (2,),
    "key_rows": (16, 32),
    "value_rows": (16, 32),
    "qk_unroll": (1,),
    "pv_unroll": (1,),
    "prefetch": (0, 1, 2),
}


def _is_wide(tier: str) -> bool:
    return TIERS[tier].vector_registers >= 32


def _wants_fewer_loads(spec: KernelSpec) -> bool:
    """Whether Intel's CPUs want wider register tiles than the default, for their fewer loads.

    An Ice Lake Xeon was measured to sustain one load for every two 512-bit multiply-adds. Tiles of
    2 vectors by 6 or 12 rows reached 82 or 93% of its peak, and 3 by 8 or 4 by 6 all of it.
    """
    return spec.target == "avx512" and spec.family not in INTEGER_FAMILIES


def _has_small_heads(spec: KernelSpec) -> bool:
    return max(spec.head_dim, spec.value_dim) <= 128


@dataclass(frozen=True)
class ForwardDecisions(Decisions):
    query_tile: int  # the most rows that share one load of K and V
    key_tile: int
    vectors: int  # width of both register tiles, in vectors of query rows
    key_rows: int  # height of the register tile of q.k
    value_rows: int  # height of the register tile of p.v
    qk_unroll: int  # of the loop over the head
    pv_unroll: int  # of the loop over keys
    prefetch: int  # of the next rows, during q.k

    _SPARE_REGISTERS: ClassVar[int] = 1

    @staticmethod
    def candidates(tier: str) -> Candidates:
        if TIERS[tier].tiles:
            return _TILE_CANDIDATES
        rows = (4, 5, 6, 8, 10, 12) if _is_wide(tier) else (4, 5, 6)
        return {
            "query_tile": (64, 128, 192, 256, 384, 512),
            "key_tile": (48, 60, 64, 96, 120, 128, 132, 192, 240, 256),
            "vectors": (2, 3, 4) if _is_wide(tier) else (2, 3),
            "key_rows": rows,
            "value_rows": rows,
            "qk_unroll": (2, 4, 8),
            "pv_unroll": (1, 2, 4),
            "prefetch": (0, 1, 2),
        }

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        row_bytes = (spec.head_dim + spec.value_dim) * (8 if spec.dtype == "float64" else 4)
        query_tiles = [tile for tile in (256, 384) if tile * row_bytes <= _TASK_BYTES]
        query_tile = max([*query_tiles, 192])  # fewer rows would share each copy of K and V
        if TIERS[spec.target].tiles:
            # AMX's products are so short that large tiles, with their fewer steps, pay.
            return cls(
                query_tile=512 if _has_small_heads(spec) else query_tile,
                key_tile=256 if _has_small_heads(spec) else 128,
                vectors=2,
                key_rows=16,
                value_rows=16,
                qk_unroll=1,
                pv_unroll=1,
                prefetch=1,
            )
        # Without a fused multiply-add, `generic` needs registers for the products too.
        rows = _WIDE_ROWS if _is_wide(spec.target) else 4 if spec.target == "generic" else 6
        return cls(
            query_tile=query_tile,
            key_tile=96 if spec.head_dim <= 256 else 48,
            vectors=2,
            key_rows=rows,
            value_rows=rows,
            qk_unroll=4,
            pv_unroll=1,
            prefetch=1,
        )

    def for_intel(self, spec: KernelSpec) -> Self:
        return (
            replace(self, vectors=4, key_rows=6, value_rows=6) if _wants_fewer_loads(spec) else self
        )

    def is_valid(self, tier: str) -> bool:
        """A key tile has to hold whole groups, and the registers all sums and operands."""
        if not super().is_valid(tier):
            return False
        registers = (max(self.key_rows, self.value_rows) + 1) * self.vectors + self._SPARE_REGISTERS
        fit = TIERS[tier].tiles or registers <= TIERS[tier].vector_registers
        return fit and self.key_tile % self.key_rows == 0


@dataclass(frozen=True)
class IntegerDecisions(ForwardDecisions):
    _SPARE_REGISTERS: ClassVar[int] = 2  # `vpmaddwd` needs one more, for its result

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        if TIERS[spec.target].tiles and _has_small_heads(spec):
            return super().default(spec)
        is_static = spec.family == "quantized"  # whose tasks keep their weights in the cache
        rows = 8 if _is_wide(spec.target) else 6 if is_static else 4  # scales take registers too
        query_tile = 128 if is_static or spec.head_dim > 256 else 384
        if TIERS[spec.target].tiles:
            return replace(super().default(spec), query_tile=query_tile)
        return cls(
            query_tile=query_tile,
            key_tile=96,
            vectors=2,
            key_rows=rows,
            value_rows=6,
            qk_unroll=2,
            pv_unroll=1,
            prefetch=1,
        )


@dataclass(frozen=True)
class BackwardDecisions(ForwardDecisions):
    """dp, dk and dv take the register tile of q.k, and dq that of p.v."""

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        if TIERS[spec.target].tiles and _has_small_heads(spec):
            return super().default(spec)
        # A task holds five tiles of rows, and a step four of keys.
        query_tile = 192 if spec.head_dim <= 64 else 128
        key_tile = 96 if spec.head_dim <= 64 else 48
        if TIERS[spec.target].tiles:
            return replace(super().default(spec), query_tile=query_tile, key_tile=64)
        return replace(super().default(spec), query_tile=query_tile, key_tile=key_tile, pv_unroll=2)

    def for_intel(self, spec: KernelSpec) -> Self:
        """dk and dv round the head up to whole strips, so only a strip that divides it pays."""
        width = math.gcd(spec.head_dim, spec.value_dim)
        if not _wants_fewer_loads(spec) or not _has_small_heads(spec):
            return self
        if width % 64 == 0:
            return replace(self, query_tile=256, vectors=4, key_rows=6, value_rows=6)
        return replace(self, query_tile=192, vectors=3) if width % 48 == 0 else self


@dataclass(frozen=True)
class DecodeDecisions(Decisions):
    """These decisions shape both loops of a kernel that reads a cache.

    Those named `tiled_*` are for the tiled walk. There, 0 stands for the forward kernel's default,
    which is also what a record without them gets.
    """

    partition: int  # the keys in a split. It is small enough to leave work for many cores
    key_tile: int
    qk_sums: int  # the most vectors in the register tile of q.k
    pv_sums: int  # the most vectors in that of p.v
    qk_unroll: int  # of the loop over the head
    pv_unroll: int  # of the loop over keys
    prefetch: int  # of each product's operand, during the product before
    tiled_query_tile: int = 0
    tiled_key_tile: int = 0
    tiled_vectors: int = 0
    tiled_rows: int = 0  # the height of both register tiles

    @staticmethod
    def candidates(tier: str) -> Candidates:
        is_wide = _is_wide(tier)
        return {
            "partition": (256, 384, 512, 1024),
            "key_tile": (16, 32, 48, 64, 96, 128),
            "qk_sums": (8, 16, 24) if is_wide else (8, 12),
            "pv_sums": (8, 16, 24) if is_wide else (8, 12),
            "qk_unroll": (1, 2, 4, 8, 16),
            "pv_unroll": (1, 2, 4, 8),
            "prefetch": (0, 1, 2),
            "tiled_query_tile": (0, 128, 256, 384),
            "tiled_key_tile": (0, 48, 96, 192),
            "tiled_vectors": (0, 1, 2, 3, 4) if is_wide else (0,),
            "tiled_rows": (0, 6, 8, 12) if is_wide else (0, 4, 6),
        }

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        row_bytes = cached_bytes(
            "float16" if spec.v_dtype == FLOAT8 else spec.v_dtype, spec.value_dim
        )
        sums = 16 if _is_wide(spec.target) else 8
        key_tile = 64 if row_bytes <= 128 else 32 if row_bytes <= 256 else 16
        return cls(
            partition=1024 if spec.dtype == INT4 else 512,  # Each split rotates its queries.
            key_tile=128 if spec.dtype == INT4 and row_bytes <= 64 else key_tile,
            qk_sums=sums,
            pv_sums=sums,
            qk_unroll=8,
            pv_unroll=4 if _is_wide(spec.target) else 8,
            prefetch=2 if _is_wide(spec.target) else 1,
        )

    def for_intel(self, spec: KernelSpec) -> Self:
        return replace(self, tiled_vectors=4, tiled_rows=6) if _is_wide(spec.target) else self

    def is_valid(self, tier: str) -> bool:
        """The tiled walk's sums and operands have to fit the registers."""
        if not super().is_valid(tier):
            return False
        registers = ((self.tiled_rows or _WIDE_ROWS) + 1) * self.tiled_vectors
        return registers < TIERS[tier].vector_registers

    def for_tiled_walk(self, spec: KernelSpec) -> ForwardDecisions:
        """The tiers with a dot instruction share these records, but keep their own register tile.
        Its strips are one vector wide, for the head groups that it takes over so early."""
        plain = ForwardDecisions.default(spec)
        plain = replace(plain, query_tile=self.tiled_query_tile or plain.query_tile)
        if TIERS[spec.target].tiles:
            return replace(plain, key_tile=64, vectors=1, value_rows=32, prefetch=2)
        if TIERS[spec.target].bf16_dot:
            return replace(plain, key_tile=64, vectors=1, value_rows=16, prefetch=2)
        return replace(
            plain,
            key_tile=self.tiled_key_tile or plain.key_tile,
            vectors=self.tiled_vectors or plain.vectors,
            key_rows=self.tiled_rows or plain.key_rows,
            value_rows=self.tiled_rows or plain.value_rows,
        )


@dataclass(frozen=True)
class RowDecisions(Decisions):
    task_elements: int
    vectors: int  # in one iteration along a row

    @staticmethod
    def candidates(tier: str) -> Candidates:
        return {"task_elements": tuple(2**n for n in range(11, 18)), "vectors": (1, 2, 4)}

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        return cls(task_elements=2**14, vectors=1)


SPACES: dict[str, type[Decisions]] = {
    "forward": ForwardDecisions,
    "backward": BackwardDecisions,
    "quantized": IntegerDecisions,
    "dynamic": IntegerDecisions,
    "decode": DecodeDecisions,
    "rows": RowDecisions,
}
