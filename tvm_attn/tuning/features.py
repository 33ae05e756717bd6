"""What the cost model sees of a candidate.

Bytes, shares and counts of operations mean the same at any head size, dtype and tier, which the
bare decisions do not. All points whose decisions have the same names get the same columns.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from tvm_attn.runtime.cpu import maker_of
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.space import DecodeDecisions, ForwardDecisions
from tvm_attn.spec import INTEGER_FAMILIES, ITEM_BYTES
from tvm_attn.tiers import TIERS
from tvm_attn.tuning.history import Subject


class Sizes(NamedTuple):
    family: str
    item_bytes: float
    head_dim: int
    value_dim: int


@functools.cache
def sizes_of(kernel: str) -> Sizes:
    """Reads a name that `records.kernel_key` made. A row kernel's head sizes are 0."""
    family, dtype, *_ = kernel.split("/")
    widths = [int(x) for x in re.findall(r"/dv?(\d{1,4})\b", kernel)] or [0]
    item_bytes = ITEM_BYTES.get(dtype, 0.5)  # Only the 4-bit cache has no whole bytes.
    return Sizes(family, item_bytes, widths[0], widths[-1])


def features(subject: Subject, decisions: Decisions, cpu: str) -> list[float]:
    """`cpu` is the one being tuned for, so that the model can trust its like most."""
    sizes = sizes_of(subject.kernel)
    found = [
        *vars(decisions).values(),
        sizes.head_dim,
        sizes.value_dim,
        sizes.item_bytes,
        subject.cpu == cpu,
        maker_of(subject.cpu) == maker_of(cpu),
    ]
    if tier := TIERS.get(subject.tier):
        found += [tier.vector_bytes, tier.byte_dot or tier.bf16_dot, tier.tiles]
    else:
        found.append(subject.tier == "cuda-sm90")
    if isinstance(decisions, ForwardDecisions):
        found += _of_tiles(sizes, subject.tier, decisions)
    if isinstance(decisions, DecodeDecisions):
        found += _of_few_rows(sizes, subject.tier, decisions)
    return found


def _of_tiles(sizes: Sizes, tier: str, decisions: ForwardDecisions) -> list[float]:
    vectors = decisions.vectors
    strip = vectors * TIERS[tier].vector_bytes // 4
    width = sizes.head_dim + sizes.value_dim
    found: list[float] = [
        sizes.family == "backward",
        sizes.family in INTEGER_FAMILIES,
        sizes.family == "dynamic",
        strip,
        _idle_share(256, strip),  # Lengths tend to be multiples of a power of two.
        _idle_share(sizes.value_dim, decisions.value_rows),
        decisions.key_tile * strip,  # the logits of a step
        decisions.key_tile * width,  # the tiles of K and V
        decisions.query_tile * width,  # a task's rows of Q and of the output
        (decisions.query_tile + decisions.key_tile) * width,
    ]
    for rows, unroll in (
        (decisions.key_rows, decisions.qk_unroll),
        (decisions.value_rows, decisions.pv_unroll),
    ):
        sums = rows * vectors
        spare_registers = TIERS[tier].vector_registers - sums - vectors
        loads_per_product = (rows + vectors) / sums
        found += [sums, spare_registers, loads_per_product, sums * unroll]
    return found


def _of_few_rows(sizes: Sizes, tier: str, decisions: DecodeDecisions) -> list[float]:
    lanes = TIERS[tier].vector_bytes // 4
    row_bytes = (sizes.head_dim + sizes.value_dim) * sizes.item_bytes
    return [
        decisions.key_tile * row_bytes,  # what a step reads, and so how far it prefetches
        decisions.partition * row_bytes,
        decisions.key_tile / lanes,
        _idle_share(decisions.partition, decisions.key_tile),
        decisions.qk_sums / TIERS[tier].vector_registers,
        decisions.pv_sums / TIERS[tier].vector_registers,
        sizes.head_dim / (lanes * decisions.qk_unroll),  # the iterations that unrolling leaves
        decisions.key_tile / decisions.pv_unroll,
    ]


def _idle_share(size: int, tile: int) -> float:
    """Returns the work that rounding `size` up to whole tiles adds, as a share of `size`."""
    return -size % tile / max(size, 1)
