"""Builds the C files that call kernels from inside a graph."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from pathlib import Path

from tvm_attn.compiler import cache, entry
from tvm_attn.native import header
from tvm_attn.spec import TARGETS, KernelSpec


def kernel_code(spec: KernelSpec) -> bytes:
    with cache.kernel_file(spec) as path:
        return path.read_bytes()


def builds(spec: KernelSpec) -> bytes:
    """Returns the `Builds` of `builds.c` for a kernel and its fallback, followed by their code."""
    specs = spec.with_fallback()
    table = struct.Struct(f"{1 + 3 * len(specs)}q")
    words = [len(specs)]
    code = b""
    for one in specs:
        own = kernel_code(one)
        tier = 0 if one.is_cuda or one.modelled else TARGETS.index(one.target)  # Any CPU will do.
        words += tier, table.size + len(code), len(own)
        code += own
    return table.pack(*words) + code


def build(source: Path, *options: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """Compiles a source that includes `attend.c` and `files`. The option "-c" gives an object."""
    included = {"targets.h": header.targets().encode(), **(files or {})}

    def make(output: Path) -> None:
        entry.compile_source(source, output, included, *options)

    return cache.built(source.stem, (source.read_bytes(), included, options), make)
