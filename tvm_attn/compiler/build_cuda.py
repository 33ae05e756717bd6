"""Schedules a spec's kernel for a GPU, and generates its code."""

from __future__ import annotations

from pathlib import Path

from tvm_attn.compiler import link_cuda
from tvm_attn.schedules.cuda.passes.lowering import Generated, generate
from tvm_attn.schedules.cuda.variants import variants
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.lowering import llvm_target
from tvm_attn.spec import KernelSpec


def build_module(spec: KernelSpec, *decisions: Decisions) -> Generated:
    return generate(variants(spec, *decisions), spec.target, llvm_target("generic"))


def write_parts(generated: Generated, path: Path) -> None:
    """Writes what `link_cuda` needs for the library at `path`."""
    path.with_suffix(link_cuda.SOURCE).write_text(generated.source)
    generated.plan.write_to_file(str(path.with_suffix(link_cuda.PLAN)))


def export(spec: KernelSpec, generated: Generated, path: Path) -> str:
    """Links the library at `path`, and returns the assembler's report."""
    write_parts(generated, path)
    return link_cuda.link_parts(spec, generated.names, path)
