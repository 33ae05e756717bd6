"""Compiles a model's kernels, through the cache."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import tvm
from tvm import s_tir, tirx

from tvm_attn.compiler import build, cache, records
from tvm_attn.compiler.folders import PACKAGE
from tvm_attn.kernels.model.nodes import Group
from tvm_attn.relax import native
from tvm_attn.relax.site import Site
from tvm_attn.runtime.cpu import Target
from tvm_attn.schedules.x86.lowering import generate, llvm_target
from tvm_attn.schedules.x86.model import register_tile, schedule_group
from tvm_attn.spec import LINEAR_DIMS, NO_DIMS, KernelSpec
from tvm_attn.tiers import without_tiles


class Kernels:
    """Each method gives a kernel's code by tier, for all the targets. The lowest comes first."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        self._is_shared = len(targets) > 1

    def attention(self, site: Site) -> dict[str, bytes]:
        specs = dict.fromkeys(
            x for target in self.targets for x in site.spec(target).with_fallback()
        )
        return {build.instruction_tier(x): native.kernel_code(x) for x in specs}

    def fused(self, group: Group) -> dict[str, bytes]:
        dtype = (group.product or group.nodes[-1]).dtype
        specs = self._specs(group.product is not None, dtype, group.multiplies_bytes)
        return {build.instruction_tier(x): self._fused(group, x) for x in specs}

    def legalized(self, function: tirx.PrimFunc) -> dict[str, bytes]:
        tiers = map(build.instruction_tier, self._specs(False, "float32", False))
        return {tier: self._legalized(function, tier) for tier in tiers}

    def panel(self, dtype: str, in_bytes: bool) -> int:
        """Returns how many columns of packed weights lie together, for a product in this dtype."""
        spec = self._specs(True, dtype, in_bytes)[0]
        return register_tile(spec, records.decisions_for(spec), self._is_shared).panel

    def _specs(self, is_product: bool, dtype: str, in_bytes: bool) -> list[KernelSpec]:
        """Returns the library's own kernels of this kind, whose decisions a model's take."""
        op, dims = ("linear", LINEAR_DIMS) if is_product else ("activation", NO_DIMS)
        real = "float64" if dtype.endswith("64") else "float32"
        if in_bytes:
            op, real = "quantized_attention", "uint8"
        specs = (  # A model's products have no schedule for AMX.
            KernelSpec(op, real, *dims, without_tiles(tier), modelled=modelled).on_lowest_tier()
            for tier, modelled in self.targets
        )
        return list(dict.fromkeys(specs))

    def _fused(self, group: Group, spec: KernelSpec) -> bytes:
        decisions = records.decisions_for(spec)
        tier = build.instruction_tier(spec)
        is_shared = self._is_shared and group.product is not None

        def make(path: Path) -> None:
            variant = schedule_group(group, spec, decisions, is_shared)
            build.export(generate([variant], spec, llvm_target(tier)), path)

        return cache.built("fused", (group, spec, decisions, tier, is_shared, _sources()), make)

    def _legalized(self, function: tirx.PrimFunc, tier: str) -> bytes:
        """Compiles TVM's own definition, with each block's outer loops over the threads."""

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


@functools.cache
def _sources() -> str:
    paths = [*sorted(PACKAGE.glob("kernels/model/*.py")), Path(__file__)]
    return hashlib.sha256(b"".join(x.read_bytes() for x in paths)).hexdigest()
