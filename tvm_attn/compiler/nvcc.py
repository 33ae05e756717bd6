"""Runs NVIDIA's compiler."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
from pathlib import Path

from tvm_attn.compiler.link import NoCompiler, run
from tvm_attn.spec import CUDA_TARGETS


def command() -> tuple[str, ...]:
    """Returns the command in NVCC, or else the nvcc on the PATH or in the toolkit's folder."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin", "nvcc")
    found = shlex.split(os.environ.get("NVCC", ""))
    if not found:
        found = [name for name in ("nvcc", str(toolkit)) if shutil.which(name)][:1]
    if not found or not shutil.which(found[0]):
        tried = f"NVCC is {shlex.join(found)!r}, which was not found" if found else "found none"
        raise NoCompiler(f"tvm-attn needs nvcc 12 or later to build its CUDA kernels: {tried}")
    return tuple(found)


@functools.cache
def version(nvcc: tuple[str, ...]) -> str:
    return run([*nvcc, "--version"])


def compile_image(source: Path, image: Path, target: str) -> str:
    """Compiles CUDA source, and returns the assembler's report.

    An image for `cuda-sm80` keeps its PTX too, so that it runs on GPUs after sm90.
    """
    arch = CUDA_TARGETS[target]
    virtual = arch.replace("sm", "compute")
    codes = f"[{arch},{virtual}]" if target == "cuda-sm80" else arch
    options = ["-std=c++17", "-w", "-fatbin", "-Xfatbin=-compress-all", "-Xptxas=-v"]
    options.append(f"-gencode=arch={virtual},code={codes}")
    return run([*command(), *options, str(source), "-o", str(image)])
