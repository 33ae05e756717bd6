"""Builds the C files that call kernels from inside a graph."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from tvm_attn.compiler import cache
from tvm_attn.compiler.link import link
from tvm_attn.native import FOLDER, LAUNCHER_OPTIONS, LAUNCHER_SOURCE, header
from tvm_attn.spec import KernelSpec

_SHARED = (LAUNCHER_SOURCE, FOLDER / "attend.c")


def kernel_code(spec: KernelSpec) -> bytes:
    with cache.kernel_file(spec) as path:
        return path.read_bytes()


def build(source: Path, *options: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """Compiles a source that includes `attend.c` and `files`. The option "-c" gives an object."""
    inputs = {path.name: path.read_bytes() for path in (*_SHARED, source)}
    inputs |= {"parameters.h": header.attend().encode(), **(files or {})}

    def make(output: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            for name, content in inputs.items():
                Path(folder, name).write_bytes(content)
            flags = (*LAUNCHER_OPTIONS, "-fno-strict-aliasing", f"-Wa,-I{folder}", *options)
            link(Path(folder, source.name), output, *flags)

    return cache.built(source.stem, (inputs, options), make)
