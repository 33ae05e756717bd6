"""Finds out which tiers this CPU runs, and chooses the one that calls use."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import platform
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from typing import NamedTuple

from tvm_attn.tiers import TIERS, needed_flags, without_tiles

# The system call that asks Linux for AMX: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18
TILE_REQUEST = (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)


class Target(NamedTuple):
    """A CPU tier or a CUDA target. If it is `modelled`, tests emulate its instructions."""

    tier: str
    modelled: bool = False


_selected: Target | None = None


@functools.cache
def _cpuinfo() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo") as lines:
            return parse_cpuinfo(lines)
    except OSError:
        return {}


def parse_cpuinfo(lines: Iterable[str]) -> dict[str, str]:
    """Returns the first CPU's entry. Linux lists no flag whose registers it does not save."""
    fields = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
    return {name.strip(): value.strip() for name, _, value in fields}


def cpu_name(info: dict[str, str] | None = None) -> str:
    info = _cpuinfo() if info is None else info
    if "model name" not in info or "cpu family" not in info:
        return platform.machine()
    return f"{info['model name']} (family {info['cpu family']}, model {info.get('model')})"


def maker_of(cpu: str) -> str:
    """Returns "intel" or "amd" for a name from `cpu_name`, and "" for any other maker."""
    return next((maker for maker in ("intel", "amd") if maker in cpu.lower()), "")


def tiers_for(flags: Set[str]) -> list[str]:
    """Returns the tiers that a CPU with these flags runs, lowest first."""
    return [tier for tier in TIERS if flags >= set(needed_flags(tier))]


def present_tiers() -> list[str]:
    """Returns the tiers whose instructions this CPU has, lowest first. It asks Linux nothing."""
    return list(filter(_has, TIERS))


def supported_tiers() -> list[str]:
    return list(filter(runs, TIERS))


def runs(tier: str) -> bool:
    """Whether this CPU runs the tier. For AMX, this asks Linux.

    A process cannot give that permission back, and then needs larger signal stacks. So a library
    call asks only when it has an AMX kernel to run.
    """
    return _has(tier) and (not TIERS[tier].tiles or _may_use_tiles())


def _has(tier: str) -> bool:
    return tier in tiers_for(set(_cpuinfo().get("flags", "").split()))


@functools.cache
def _may_use_tiles() -> bool:
    """Asks Linux for AMX. It refuses before 5.16, or while a signal stack is too small."""
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_REQUEST)) == 0


def require_tier(tier: str, source: str) -> str:
    """Returns `tier` if this CPU runs it. Otherwise the error names the `source` of the wish."""
    if not runs(_require_instructions(tier, source)):
        raise ValueError(f"{source}: {tier!r} needs a permission that the operating system refused")
    return tier


def _require_instructions(tier: str, source: str) -> str:
    if not _has(tier):
        problem = "needs instructions that this CPU lacks" if tier in TIERS else "is not a tier"
        present = ", ".join(present_tiers())
        raise ValueError(f"{source}: {tier!r} {problem}; expected one of {present}")
    return tier


def current_target() -> Target:
    """Returns the best tier, or the one that TVM_ATTN_TARGET named at the first call.

    It may be `amx` though Linux will refuse that, since nothing has asked yet.
    """
    global _selected
    if _selected is None:
        forced = os.environ.get("TVM_ATTN_TARGET", "").strip()
        _selected = Target(
            _require_instructions(forced, "TVM_ATTN_TARGET") if forced else present_tiers()[-1]
        )
    return _selected


def permitted_tier() -> str:
    """Returns the tier that calls really get, for a report or a search. It may ask for AMX."""
    tier, modelled = current_target()
    return tier if modelled or runs(tier) else without_tiles(tier)


@contextmanager
def using_tier(tier: str) -> Iterator[None]:
    """Lets a test run a tier's schedule, on a model of its instructions if the CPU lacks them."""
    global _selected
    previous = _selected
    _selected = Target(tier, modelled=not runs(tier))
    try:
        yield
    finally:
        _selected = previous
