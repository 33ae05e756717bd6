"""The disk cache of compiled kernels.

A file appears by a rename and ends in a digest of itself, so neither a race, a kill nor a cut-off
copy can get bad code loaded. There are no locks to go stale: two processes may both compile.
"""

from __future__ import annotations

import functools
import hashlib
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tvm_attn.compiler import nvcc, records, sources
from tvm_attn.compiler.folders import explaining_noexec, kernel_folder, write_whole
from tvm_attn.compiler.link import NoCompiler as NoCompiler
from tvm_attn.compiler.link import link
from tvm_attn.compiler.workers import SHARED, Workers
from tvm_attn.native import LAUNCHER_OPTIONS, LAUNCHER_SOURCE
from tvm_attn.runtime.cpu import present_tiers
from tvm_attn.runtime.forks import no_fork
from tvm_attn.runtime.library import Launcher
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec

_DIGEST_BYTES = 32


def kernel_file(
    spec: KernelSpec, is_quiet: bool = False, workers: Workers = SHARED
) -> AbstractContextManager[Path]:
    """Gives the spec's `.so`, which a worker compiles if need be. Load it inside the `with`."""
    decisions = [records.decisions_for(one) for one in spec.tuned_as()]
    with no_fork:  # reading the version of TVM imports modules
        identity = sources.digest(spec.is_cuda)

    def make() -> bytes:
        if not is_quiet:
            print(f"tvm-attn: compiling {spec.name} (first use)", file=sys.stderr, flush=True)
        job = functools.partial(_compile, spec, decisions, identity)
        return workers.make(f"{spec.name}.so", job)

    host = present_tiers()[-1] if spec.modelled else None
    if spec.is_cuda:
        host = nvcc.version(nvcc.command())
    return _cached(f"{spec.name}-{_key(spec, decisions, host, identity)}.so", make)


def _compile(spec: KernelSpec, decisions: list[Decisions], identity: str, path: Path) -> None:
    """Runs in a worker. It refuses newer sources, whose kernel the caller would call wrongly."""
    if sources.digest(spec.is_cuda) != identity:
        raise RuntimeError("tvm-attn or TVM has changed since this process started; restart it")
    from tvm_attn.compiler import build

    build.build(spec, path, *decisions)


def built(name: str, identity: object, write: Callable[[Path], None]) -> bytes:
    """Returns the content of a file that is no kernel, which `write` makes in this process.

    `identity` has to hold everything that shapes the file.
    """
    file_name = f"{name}-{_key(identity, sources.digest(False))}.part"

    def make() -> bytes:
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            write(Path(folder, file_name))
            return Path(folder, file_name).read_bytes()

    with _cached(file_name, make) as path:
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
    with _cached(name, lambda: SHARED.make("launcher.so", _link_launcher)) as path:
        return Launcher(path)


def _link_launcher(path: Path) -> None:
    link(LAUNCHER_SOURCE, path, *LAUNCHER_OPTIONS)


def _key(*parts: object) -> str:
    system = sys.platform, platform.machine(), platform.libc_ver()
    return hashlib.sha256(repr((system, parts)).encode()).hexdigest()[:20]


@contextmanager
def _cached(name: str, make: Callable[[], bytes]) -> Iterator[Path]:
    """Gives the cached file, or a temporary one if the cache cannot be written."""
    stored = kernel_folder() / name
    if not is_whole(stored):
        content = make()
        try:
            _store(stored, content)
        except OSError as error:
            advice = "set TVM_ATTN_CACHE to a writable folder to keep it"
            print(f"tvm-attn: cannot cache {name}: {error}; {advice}", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
                Path(folder, name).write_bytes(content)
                with explaining_noexec(Path(folder), "TVM_ATTN_CACHE"):
                    yield Path(folder, name)
            return
    with explaining_noexec(stored.parent, "TVM_ATTN_CACHE"):
        yield stored


def is_whole(path: Path) -> bool:
    """Whether the file exists and ends in the digest of the rest."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content + hashlib.sha256(content).digest())
