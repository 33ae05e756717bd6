"""The source files that shape a kernel. Their digest is part of the cache's key."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

from tvm_attn.compiler.folders import PACKAGE

# A folder counts with everything below it, so that no new or moved file can be missed.
_ROOTS = ("spec.py", "parameters.py", "compiler", "kernels", "native", "schedules")


def files(is_cuda: bool) -> list[Path]:
    """A GPU's kernel has code for its host too, but a CPU's kernel has none for a GPU."""
    found = [path for root in _ROOTS for path in _files_under(PACKAGE / root)]
    if is_cuda:
        return found
    return [path for path in found if not path.is_relative_to(PACKAGE / "schedules/cuda")]


@functools.cache
def digest(is_cuda: bool) -> str:
    """It covers the version of TVM too, and so that of LLVM."""
    total = hashlib.sha256(importlib.metadata.version("apache-tvm").encode())
    for path in files(is_cuda):
        total.update(os.fsencode(path.relative_to(PACKAGE)))
        total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()


def _files_under(root: Path) -> list[Path]:
    paths = [root, *sorted(root.rglob("*"))]
    return [path for path in paths if path.parent.name != "__pycache__" and path.is_file()]
