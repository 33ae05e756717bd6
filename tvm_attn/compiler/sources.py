"""The source files that shape a kernel. Their digest is part of the cache's key."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

from tvm_attn.compiler.folders import PACKAGE

# A folder counts with everything below it, so that no new or moved file can be missed.
_ROOTS = ("spec.py", "tiers.py", "parameters.py", "compiler", "kernels", "native", "schedules")


def digest(is_cuda: bool) -> str:
    """A CUDA kernel depends on all the sources, and a CPU kernel on all but CUDA's schedules."""
    return _digests()[is_cuda]


def files() -> list[Path]:
    return [path for root in _ROOTS for path in _files_under(PACKAGE / root)]


@functools.cache
def _digests() -> dict[bool, str]:
    """Takes both digests at once, so that they describe one state of the files."""
    # TVM's version fixes that of LLVM too.
    compiler = importlib.metadata.version("apache-tvm").encode()
    for_cpu = hashlib.sha256(compiler)
    for_cuda = hashlib.sha256(compiler)
    for path in files():
        name = path.relative_to(PACKAGE)
        entry = os.fsencode(name) + hashlib.sha256(path.read_bytes()).digest()
        for_cuda.update(entry)
        if not name.is_relative_to("schedules/cuda"):
            for_cpu.update(entry)
    return {False: for_cpu.hexdigest(), True: for_cuda.hexdigest()}


def _files_under(root: Path) -> list[Path]:
    paths = [root, *sorted(root.rglob("*"))]
    return [path for path in paths if path.parent.name != "__pycache__" and path.is_file()]
