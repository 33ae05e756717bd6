"""Reads tuned decisions from MetaSchedule's JSON databases, without importing TVM.

A record's trace samples each decision and annotates the root block with it. Further annotations
name the format, the kernel and the CPU. The last record marked as a winner is the one in use.
"""

from __future__ import annotations

import functools
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_attn.compiler.folders import SHIPPED_LOGS, user_logs
from tvm_attn.runtime.cpu import cpu_name, maker_of
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.spaces import FAMILIES, space_of
from tvm_attn.spec import KernelSpec, code_tier
from tvm_attn.tiers import TIERS

FORMAT = 1
PREFIX = "tvm_attn."
RECORD_FILE = "database_tuning_record.json"


@dataclass(frozen=True)
class Record:
    """One timed candidate of a search."""

    kernel: str
    cpu: str
    decisions: Decisions
    seconds: float
    is_winner: bool
    path: Path
    # Its time over that of the kernel in use, in the same race. Early records have none.
    ratio: float | None = None


def kernel_key(spec: KernelSpec) -> str:
    """Names the records of a spec. Masks, softcap and packing all use the plain kernel's."""
    parts = [spec.family, spec.plain().dtype]
    if spec.head_dim:
        parts.append(f"d{spec.head_dim}")
    if spec.value_dim != spec.head_dim:
        parts.append(f"dv{spec.value_dim}")
    if spec.value_dtype:
        parts.append(f"v_{spec.value_dtype}")
    return "/".join(parts)


def decisions_for(spec: KernelSpec, *more_logs: Path, cpu: str = "") -> Decisions:
    """Returns a spec's tuned decisions, or else its default, on this CPU or the one named."""
    cpu = cpu or cpu_name()
    record = winners(spec.plain().target, *more_logs, cpu=cpu).get(kernel_key(spec))
    return record.decisions if record and record.decisions.fits(spec) else default_for(spec, cpu)


def default_for(spec: KernelSpec, cpu: str) -> Decisions:
    """Returns the decisions of a kernel that has no record."""
    default = space_of(spec.family, spec.target).default(spec)
    return default.for_intel(spec) if maker_of(cpu) == "intel" else default


def in_use(tier: str) -> dict[str, Record]:
    """Returns the records that calls on this tier follow, some of which a lower tier holds."""
    return {
        kernel: record
        for holder in {tier, *(code_tier(tier, family, "float32") for family in FAMILIES)}
        for kernel, record in winners(holder).items()
        if code_tier(tier, *kernel.split("/")[:2]) == holder
    }


def winners(tier: str, *more_logs: Path, cpu: str = "") -> dict[str, Record]:
    """Returns the record in use for each kernel. The user's records override the shipped ones."""
    found = _shipped_winners(tier, maker_of(cpu or cpu_name()))
    for logs in (user_logs(), *more_logs):
        if logs.resolve() != SHIPPED_LOGS.resolve():  # Maintainers tune into that folder.
            found += (record for record in read(logs, tier) if record.is_winner)
    return {record.kernel: record for record in found}


def _shipped_winners(tier: str, maker: str) -> list[Record]:
    """With AVX-512, another maker's records count only where this one has none for the tier."""
    found = [record for record in read(SHIPPED_LOGS, tier) if record.is_winner]
    if tier not in TIERS or TIERS[tier].vector_bytes < 64:
        return found
    return [record for record in found if maker_of(record.cpu) == maker] or found


def read(logs: Path, tier: str) -> list[Record]:
    """Returns a tier's records, oldest first. A damaged line is reported and skipped."""
    path = logs / tier / RECORD_FILE
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return _parse_file(text, tier, path)


@functools.lru_cache(maxsize=32)
def _parse_file(text: str, tier: str, path: Path) -> list[Record]:
    found = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                found.append(_parse(line, tier, path))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                reason = f"{type(error).__name__}: {error}"
                print(
                    f"tvm-attn: skipped the record at {path}:{number} ({reason})", file=sys.stderr
                )
    return found


def _parse(line: str, tier: str, path: Path) -> Record:
    _, ((instructions, choices), (seconds, *_), *_) = json.loads(line)
    chosen = dict(choices)
    sampled: dict[str, Any] = {}
    notes: dict[str, Any] = {}
    for number, (kind, inputs, attributes, outputs) in enumerate(instructions):
        if kind == "SampleCategorical":
            sampled[outputs[0]] = attributes[0][chosen[number]]
        elif kind == "Annotate":
            value = sampled.get(inputs[1], inputs[1])
            name = attributes[0].removeprefix(PREFIX)
            notes[name] = value.strip('"') if isinstance(value, str) else value
    if notes["format"] != FORMAT:
        raise ValueError(f"format {notes['format']}, but this release reads format {FORMAT}")
    family, _dtype, *_ = notes["kernel"].split("/")
    space = space_of(family, tier)
    # A decision that is newer than the record has a default.
    decisions = space(**{name: notes[name] for name in space.candidates(tier) if name in notes})
    if not decisions.is_valid(tier):
        raise ValueError(f"{decisions} is outside the search space of {tier}")
    ratio = float(notes["ratio"]) if "ratio" in notes else None
    if not all(0 < float(x) < math.inf for x in (seconds, ratio) if x is not None):
        raise ValueError(f"no trial takes {seconds} seconds, at a ratio of {ratio}")
    is_winner = "winner" in notes
    return Record(
        notes["kernel"], str(notes["cpu"]), decisions, float(seconds), is_winner, path, ratio
    )
