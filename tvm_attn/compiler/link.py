"""Runs the system's C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tvm_attn.native import FOLDER, header
from tvm_attn.parameters import Parameter


class NoCompiler(RuntimeError):
    pass


def c_compiler() -> list[str]:
    """Returns the command in CC, or else the compiler on the PATH."""
    found = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "")
    compiler = shlex.split(found)
    if not compiler or not shutil.which(compiler[0]):
        tried = f"CC is {found!r}, which was not found" if found else "found no cc, gcc or clang"
        raise NoCompiler(f"tvm-attn needs a C compiler to build its kernels: {tried}")
    return compiler


def link(source: Path, output: Path, *options: str) -> None:
    """Makes a shared library from an object or C file."""
    run([*c_compiler(), "-shared", "-fPIC", "-O2", str(source), "-o", str(output), *options])


def guard_options(parameters: Iterable[Parameter]) -> list[str]:
    """Returns what puts `guard.c` before a kernel that takes these parameters."""
    return [str(FOLDER / "guard.c"), f"-DTYPES={header.ffi_types(parameters)}", "-ldl"]


def run(command: list[str]) -> str:
    """Runs a command, and returns all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{done.stderr.strip()}")
    return done.stdout + done.stderr
