"""Schedules a spec's kernel, generates its code and links it."""

from __future__ import annotations

from pathlib import Path

import tvm

from tvm_attn.compiler.folders import PACKAGE
from tvm_attn.compiler.link import guard_options, link
from tvm_attn.parameters import COMMON_PARAMETERS, PARAMETERS
from tvm_attn.runtime.cpu import present_tiers
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.lowering import generate, llvm_target
from tvm_attn.schedules.x86.routines import routines
from tvm_attn.spec import KernelSpec


def build(spec: KernelSpec, path: Path, *decisions: Decisions) -> None:
    """Writes the spec's library to `path`, and may leave other files beside it."""
    if spec.is_cuda:
        # A first call on the CPU should not wait for this import.
        from tvm_attn.compiler import build_cuda

        build_cuda.export(spec, build_cuda.build_module(spec, *decisions), path)
    else:
        options = guard_options((*COMMON_PARAMETERS, *PARAMETERS[spec.op]))
        if spec.modelled:
            options.append(str(PACKAGE / "schedules/x86/amx_model.c"))
        export(build_module(spec, *decisions), path, *options)


def tvm_target(spec: KernelSpec) -> tvm.target.Target:
    from tvm_attn.schedules.cuda.passes.lowering import cuda_target

    return (cuda_target if spec.is_cuda else llvm_target)(spec.target)


def build_module(spec: KernelSpec, *decisions: Decisions) -> tvm.runtime.Module:
    """There is one of `decisions` for each of `spec.tuned_as()`. Tuning passes only the first."""
    target = llvm_target(instruction_tier(spec))
    return generate(routines(spec, *decisions), spec, target, "unchecked")  # `guard.c` calls it.


def instruction_tier(spec: KernelSpec) -> str:
    """Returns the tier whose instructions the code may use: this CPU's, for a modelled spec."""
    return present_tiers()[-1] if spec.modelled else spec.target


def export(module: tvm.runtime.Module, path: Path, *options: str) -> None:
    compiled = path.with_suffix(".o")
    module.write_to_file(str(compiled))
    link(compiled, path, *options, "-lm", "-Wl,--strip-debug")
