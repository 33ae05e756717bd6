"""Compiles a model's kernels, through the cache."""

from __future__ import annotations

import functools
import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import tvm
from tvm import s_tir, tirx

from tvm_attn.compiler import build, cache, records
from tvm_attn.compiler.folders import PACKAGE
from tvm_attn.kernels.model.nodes import TERM_MULTIPLE, Group
from tvm_attn.runtime.cpu import Target
from tvm_attn.schedules.x86.lowering import generate, llvm_target
from tvm_attn.schedules.x86.model import register_tile, schedule_group
from tvm_attn.schedules.x86.space import Decisions
from tvm_attn.spec import LINEAR_DIMS, NO_DIMS, KernelSpec


class Kernels:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._tuned = functools.cache(self._find_tuned)

    def fused(self, group: Group) -> bytes:
        widest = group.product or group.nodes[-1]
        spec, decisions = self._tuned(group.product is not None, widest.dtype.endswith("64"))
        tier = build.instruction_tier(spec)

        def make(path: Path) -> None:
            variant = schedule_group(group, spec, decisions)
            build.export(generate([variant], spec, llvm_target(tier)), path)

        return cache.built("fused", (group, spec, decisions, tier, _sources()), make)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """Lays `[K,N]` out as `[strip, term, column]`, so that a strip is one run of memory."""
        width = register_tile(*self._tuned(True, weights.dtype.name.endswith("64"))).strip
        terms, columns = weights.shape
        padded = np.pad(weights, ((0, -terms % TERM_MULTIPLE), (0, -columns % width)))
        return padded.reshape(len(padded), -(-columns // width), width).swapaxes(0, 1)

    def legalized(self, function: tirx.PrimFunc) -> bytes:
        """Compiles TVM's own definition, with each block's outer loops over the threads."""
        tier = build.instruction_tier(self._tuned(False, False)[0])

        def make(path: Path) -> None:
            sch = s_tir.Schedule(function.with_attr("global_symbol", "main"))
            with suppress(s_tir.ScheduleError):
                for block in sch.get_child_blocks(sch.get_sblock("root")):
                    kinds = [x.iter_type for x in sch.get(block).iter_vars]
                    outer = sch.get_loops(block)[: min(kinds.count(tirx.IterVar.DataPar), 2)]
                    if outer:
                        sch.parallel(sch.fuse(*outer))
            # With no assertions, the library needs no symbol of tvm-ffi's.
            with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
                build.export(tirx.build(sch.mod, llvm_target(tier)), path)

        return cache.built("legalized", (function.script(), tier, _sources()), make)

    def _find_tuned(self, is_product: bool, is_wide: bool) -> tuple[KernelSpec, Decisions]:
        """Returns the library's own kernel of this kind, and its decisions."""
        op, dims = ("linear", LINEAR_DIMS) if is_product else ("activation", NO_DIMS)
        real = "float64" if is_wide else "float32"
        tier, modelled = self.target
        spec = KernelSpec(op, real, *dims, tier, modelled=modelled).on_lowest_tier()
        return spec, records.decisions_for(spec)


@functools.cache
def _sources() -> str:
    paths = [*sorted(PACKAGE.glob("kernels/model/*.py")), Path(__file__)]
    return hashlib.sha256(b"".join(x.read_bytes() for x in paths)).hexdigest()
