"""Writes a bundle: its kernels, the launcher, the module for C and tvm-ffi, and the manifest."""

from __future__ import annotations

import dataclasses
import json
import platform
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from filelock import FileLock

from tvm_attn.compiler import cache, entry, nvcc
from tvm_attn.compiler.folders import write_whole
from tvm_attn.compiler.link import c_compiler, link
from tvm_attn.compiler.workers import Workers
from tvm_attn.native import LAUNCHER_OPTIONS, LAUNCHER_SOURCE
from tvm_attn.parameters import REVISION
from tvm_attn.runtime.bundle import FORMAT, MANIFEST, Bundle, Entry, calling_convention, file_name
from tvm_attn.spec import KernelSpec


def write(
    folder: Path,
    specs: Iterable[KernelSpec],
    version: str,
    jobs: int,
    on_kernel: Callable[[str], object],
) -> Bundle:
    """Compiles these kernels, and adds them to the bundle."""
    specs = list(specs)
    # All kernels of a bundle are called in one way, so those of an older revision are built again.
    if (folder / MANIFEST).exists() and (old := Bundle(folder)).revision < REVISION:
        specs = list(dict.fromkeys([*specs, *old.entries]))
    # A missing compiler or a bad folder should show before the long wait.
    c_compiler()
    if any(spec.is_cuda for spec in specs):
        nvcc.command()
    folder.mkdir(parents=True, exist_ok=True)
    return add(folder, _compile_all(specs, jobs, on_kernel), version)


def add(folder: Path, built: dict[KernelSpec, bytes], version: str) -> Bundle:
    """Adds compiled kernels to the bundle, or replaces them.

    The manifest changes last, by one rename. Replaced files stay, since a running process or a C
    program may still need them.
    """
    with FileLock(folder / ".lock"):
        entries = {}
        if (folder / MANIFEST).exists():
            old = Bundle(folder)
            entries = {spec: one for spec, one in old.entries.items() if spec not in built}
        code = {spec: old.verified(one).read_bytes() for spec, one in entries.items()} | built
        entries |= {spec: _store(folder, spec.name, code[spec]) for spec in built}
        entries = dict(sorted(entries.items(), key=lambda item: item[1].file))
        launcher_entry = _store(folder, "launcher", _launcher())
        manifest = {
            "format": FORMAT,
            "version": version,
            "machine": platform.machine(),
            "targets": sorted({spec.target for spec in entries}),
            "calling_convention": calling_convention(),
            "launcher": dataclasses.asdict(launcher_entry),
            "kernels": [{"spec": x.as_json(), **dataclasses.asdict(y)} for x, y in entries.items()],
        }
        kernels = [(spec, one.file, code[spec]) for spec, one in entries.items()]
        for name, content in entry.module_files(kernels).items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_whole(folder / name, content)
        write_whole(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    return Bundle(folder)


def _launcher() -> bytes:
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as scratch:
        link(LAUNCHER_SOURCE, Path(scratch, "launcher.so"), *LAUNCHER_OPTIONS)
        return Path(scratch, "launcher.so").read_bytes()


def _store(folder: Path, name: str, code: bytes) -> Entry:
    stored = Entry.of(name, code)
    stored = dataclasses.replace(stored, file=file_name(name, stored.sha256))
    write_whole(folder / stored.file, code)
    return stored


def _compile_all(
    specs: list[KernelSpec], jobs: int, on_kernel: Callable[[str], object]
) -> dict[KernelSpec, bytes]:
    """Each thread here only waits for a worker process, so closing those ends it at once."""
    workers = Workers()
    threads = ThreadPoolExecutor(jobs)
    try:
        futures = {threads.submit(_compile, spec, workers): spec for spec in specs}
        built = {}
        for future in as_completed(futures):
            on_kernel(futures[future].name)
            built[futures[future]] = future.result()
        return built
    finally:
        workers.close()
        threads.shutdown(cancel_futures=True)


def _compile(spec: KernelSpec, workers: Workers) -> bytes:
    """Compiles through the cache, so that a build that was stopped loses little."""
    with cache.kernel_file(spec, is_quiet=True, workers=workers) as path:
        return path.read_bytes()
