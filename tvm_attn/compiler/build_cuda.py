"""Schedules a spec's kernel for a GPU, and links its code with what launches it."""

from __future__ import annotations

import json
from pathlib import Path

from tvm_attn.compiler import nvcc
from tvm_attn.compiler.link import guard_options, link
from tvm_attn.native import FOLDER, header
from tvm_attn.parameters import CUDA_PARAMETERS, PARAMETERS
from tvm_attn.schedules.cuda.passes.lowering import Generated, generate
from tvm_attn.schedules.cuda.variants import variants
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86.lowering import llvm_target
from tvm_attn.spec import KernelSpec


def build_module(spec: KernelSpec, *decisions: Decisions) -> Generated:
    return generate(variants(spec, *decisions), spec.target, llvm_target("generic"))


def export(spec: KernelSpec, generated: Generated, path: Path) -> str:
    """Links the library at `path`, and returns the assembler's report.

    The CUDA source and the compiled image stay beside it.
    """
    source, image, plan, driver = map(path.with_suffix, (".cu", ".fatbin", ".o", ".h"))
    driver.write_text(header.cuda_driver())
    source.write_text(generated.source)
    report = nvcc.compile_image(source, image, spec.target)
    generated.plan.write_to_file(str(plan))
    constants = {
        "NAMES": ",".join(map(json.dumps, generated.names)),
        "IMAGE": json.dumps(str(image), ensure_ascii=False),
    }
    options = [f"-D{name}={value}" for name, value in constants.items()]
    options += ["-std=gnu11", "-pthread", "-Wl,-Bsymbolic", "-Wl,--strip-debug"]
    options += guard_options((*CUDA_PARAMETERS, *PARAMETERS[spec.op]))
    link(FOLDER / "cuda_entry.c", path, str(plan), "-include", str(driver), *options)
    return report
