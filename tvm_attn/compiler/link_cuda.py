"""Compiles a kernel's CUDA source, and links it with what launches it. This needs no TVM."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from tvm_attn.compiler import nvcc
from tvm_attn.compiler.link import guard_options, link
from tvm_attn.native import FOLDER, header
from tvm_attn.parameters import CUDA_PARAMETERS, PARAMETERS
from tvm_attn.spec import KernelSpec

# A library's parts lie beside it, with these suffixes.
SOURCE = ".cu"
PLAN = ".o"


def link_parts(spec: KernelSpec, names: Sequence[str], path: Path) -> str:
    """Links the library at `path`, and returns the assembler's report.

    `names` are those of the device's functions. The compiled image stays beside the library.
    """
    source, plan, image, driver = map(path.with_suffix, (SOURCE, PLAN, ".fatbin", ".h"))
    driver.write_text(header.cuda_driver())
    report = nvcc.compile_image(source, image, spec.target)
    constants = {
        "NAMES": ",".join(map(json.dumps, names)),
        "IMAGE": json.dumps(str(image), ensure_ascii=False),
    }
    options = [f"-D{name}={value}" for name, value in constants.items()]
    options += ["-std=gnu11", "-pthread", "-Wl,-Bsymbolic", "-Wl,--strip-debug"]
    options += guard_options((*CUDA_PARAMETERS, *PARAMETERS[spec.op]))
    link(FOLDER / "cuda_entry.c", path, str(plan), "-include", str(driver), *options)
    return report
