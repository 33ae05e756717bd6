"""Builds the C files that call kernels from inside a graph."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from tvm_attn.compiler import cache, entry
from tvm_attn.spec import KernelSpec


def kernel_code(spec: KernelSpec) -> bytes:
    with cache.kernel_file(spec) as path:
        return path.read_bytes()


def build(source: Path, *options: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """Compiles a source that includes `attend.c` and `files`. The option "-c" gives an object."""

    def make(output: Path) -> None:
        entry.compile_source(source, output, files or {}, *options)

    return cache.built(source.stem, (source.read_bytes(), files, options), make)
