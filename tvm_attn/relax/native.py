"""Builds the C files that call kernels from inside a graph."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from tvm_attn import parameters
from tvm_attn.compiler import cache
from tvm_attn.compiler.link import link
from tvm_attn.runtime.library import FFI_TYPES, LAUNCHER_OPTIONS, LAUNCHER_SOURCE
from tvm_attn.spec import KernelSpec

_SHARED = (LAUNCHER_SOURCE, Path(__file__).with_name("attend.c"))
_C_TYPES = {"pointer": "const char *", "int64": "int64_t ", "float64": "double "}


def kernel_code(spec: KernelSpec) -> bytes:
    with cache.kernel_file(spec) as path:
        return path.read_bytes()


def build(source: Path, *options: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """A library, or an object with "-c", from a source that includes `attend.c` and `files`."""
    inputs = {path.name: path.read_bytes() for path in (*_SHARED, source)}
    inputs |= {"parameters.h": _header().encode(), **(files or {})}

    def make(output: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            for name, content in inputs.items():
                Path(folder, name).write_bytes(content)
            flags = (*LAUNCHER_OPTIONS, "-fno-strict-aliasing", f"-Wa,-I{folder}", *options)
            link(Path(folder, source.name), output, *flags)

    return cache.built(source.stem, (inputs, options), make)


def _header() -> str:
    """The 8-bit kernel's parameters start with those of the other two."""
    own = parameters.PARAMETERS["quantized_attention"]
    types = (FFI_TYPES[kind] for _, kind in (*parameters.COMMON_PARAMETERS, *own))
    return "\n".join(
        [
            f'#define ENTRY_SYMBOL "{parameters.ENTRY_SYMBOL}"',
            f'#define SCRATCH_SYMBOL "{parameters.SCRATCH_SYMBOL}"',
            f"static const int32_t PARAMETER_TYPES[] = {{{', '.join(map(str, types))}}};",
            "typedef struct {",
            *(f"  {_C_TYPES[kind]}{name};" for name, kind in own),
            "} Parameters;\n",
        ]
    )
