"""Compiles the C files that include the checked entry on tensors."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tvm_attn.compiler.link import link
from tvm_attn.native import FOLDER, LAUNCHER_OPTIONS, header
from tvm_attn.spec import KernelSpec

MODULE = "tvm_attn.so"
_DLPACK_HEADER = "dlpack/dlpack.h"


def compile_source(source: Path, output: Path, files: Mapping[str, bytes], *options: str) -> None:
    """`source` may include `files` too. The option "-c" gives an object and not a library."""
    generated = {"parameters.h": header.entry(), "cuda_driver.h": header.cuda_driver()}
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        for name, text in generated.items():
            Path(folder, name).write_text(text)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        flags = [*LAUNCHER_OPTIONS, "-fno-strict-aliasing", f"-Wa,-I{folder}"]
        flags += [f"-I{path}" for path in (folder, FOLDER, _ffi_headers())]
        link(source, output, *flags, *options, *([] if "-c" in options else ["-ldl", "-lm"]))


def module_files(
    kernels: Iterable[tuple[KernelSpec, str, bytes]], *options: str
) -> dict[str, bytes]:
    """Returns a bundle's module and the files that programs build against, by their names.

    Each of `kernels` is a spec, a file's name and its code.
    """
    tables = {"targets.h": header.targets(), "kernels.h": header.kernel_table(kernels)}
    # The module is never unloaded, since its threads outlive every call.
    flags = "-fvisibility=hidden", f"-Wl,-soname,{MODULE}", "-Wl,-z,nodelete", *options
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        path = Path(folder, MODULE)
        encoded = {name: text.encode() for name, text in tables.items()}
        compile_source(FOLDER / "module/module.c", path, encoded, *flags)
        code = path.read_bytes()
    return {name: path.read_bytes() for name, path in _interface().items()} | {MODULE: code}


def module_file_names() -> list[str]:
    return [*_interface(), MODULE]


def _interface() -> dict[str, Path]:
    own = {name: FOLDER / "module" / name for name in ("tvm_attn.h", "tvm_attn-config.cmake")}
    return own | {_DLPACK_HEADER: _ffi_headers() / _DLPACK_HEADER}


def _ffi_headers() -> Path:
    """This does not import tvm-ffi, which would import PyTorch."""
    found = importlib.util.find_spec("tvm_ffi")
    assert found and found.origin
    return Path(found.origin).with_name("include")
