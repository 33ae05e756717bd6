"""The disk cache of compiled kernels.

A file appears by a rename and ends in a digest of itself, so neither a race, a kill nor a cut-off
copy can get bad code loaded. There are no locks to go stale: two processes may both compile.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tvm_attn.compiler import nvcc, records, sources
from tvm_attn.compiler.folders import kernel_folder, write_whole
from tvm_attn.compiler.link import NoCompiler as NoCompiler
from tvm_attn.compiler.link import link
from tvm_attn.runtime.cpu import supported_tiers
from tvm_attn.runtime.library import LAUNCHER_OPTIONS, LAUNCHER_SOURCE, Launcher
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec

_DIGEST_BYTES = 32


def kernel_file(
    spec: KernelSpec, in_new_process: bool = False, is_quiet: bool = False
) -> AbstractContextManager[Path]:
    """The spec's `.so`, compiled if need be. Load it before leaving the `with`."""
    decisions = [records.decisions_for(one) for one in spec.tuned_as()]

    def compile_to(path: Path) -> None:
        if not is_quiet:
            print(f"tvm-attn: compiling {spec.name} (first use)", file=sys.stderr, flush=True)
        (_compile_apart if in_new_process else _compile)(spec, decisions, path)

    host = supported_tiers()[-1] if spec.modelled else None
    if spec.is_cuda:
        host = nvcc.version(nvcc.command())
    identity = sources.digest(spec.is_cuda)
    return _cached(f"{spec.name}-{_key(spec, decisions, host, identity)}.so", compile_to)


def _compile(spec: KernelSpec, decisions: list[Decisions], path: Path) -> None:
    with _collector_paused():  # TVM and PyTorch load a third faster
        from tvm_attn.compiler import build

    build.build(spec, path, *decisions)


def _compile_apart(*arguments: object) -> None:
    code = f"import pickle, sys; sys.path[:] = {sys.path!r}; pickle.load(sys.stdin.buffer)()"
    job = pickle.dumps(functools.partial(_compile, *arguments))  # type: ignore[arg-type]
    done = subprocess.run([sys.executable, "-c", code], input=job, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"compiling a kernel failed:\n{done.stderr.decode(errors='replace')}")


def built(name: str, identity: object, make: Callable[[Path], None]) -> bytes:
    """The content of any other compiled file. `identity` holds all that shapes it."""
    with _cached(f"{name}-{_key(identity, sources.digest(False))}.part", make) as path:
        content = path.read_bytes()
        return content[:-_DIGEST_BYTES] if is_whole(path) else content


def stored_kernels() -> list[str]:
    names = {
        path.name.rpartition("-")[0] for path in kernel_folder().glob("*.so") if is_whole(path)
    }
    return sorted(names - {"launcher"})


@functools.cache
def launcher() -> Launcher:
    name = f"launcher-{_key(LAUNCHER_SOURCE.read_bytes(), LAUNCHER_OPTIONS)}.so"
    with _cached(name, lambda path: link(LAUNCHER_SOURCE, path, *LAUNCHER_OPTIONS)) as path:
        return Launcher(path)


@contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _key(*parts: object) -> str:
    system = sys.platform, platform.machine(), platform.libc_ver()
    return hashlib.sha256(repr((system, parts)).encode()).hexdigest()[:20]


@contextmanager
def _cached(name: str, make: Callable[[Path], None]) -> Iterator[Path]:
    stored = kernel_folder() / name
    if is_whole(stored):
        yield stored
        return
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        fresh = Path(folder, name)
        make(fresh)
        try:
            _store(stored, fresh.read_bytes())
        except OSError as error:
            advice = "set TVM_ATTN_CACHE to a writable folder to keep it"
            print(f"tvm-attn: cannot cache {name}: {error}; {advice}", file=sys.stderr)
            stored = fresh
        yield stored


def is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content + hashlib.sha256(content).digest())
