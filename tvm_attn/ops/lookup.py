"""Finds a spec's kernel: already loaded, else in a bundle, else in the cache, else compiled now."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import shlex
import threading
from pathlib import Path
from typing import Any

from tvm_attn.parameters import PARAMETERS, REVISION, arguments_of
from tvm_attn.runtime.bundle import Bundle
from tvm_attn.runtime.calling import NamedKernel, OlderKernel, Run
from tvm_attn.runtime.cpu import Target, current_target, runs
from tvm_attn.runtime.device import Device, DeviceKernel
from tvm_attn.runtime.forks import no_fork
from tvm_attn.runtime.library import ALL_THREADS, Kernel
from tvm_attn.runtime.recording import recorder
from tvm_attn.spec import KernelSpec
from tvm_attn.tiers import without_tiles

_IN_WHEEL = Path(__file__).parent.parent / "bundle"

_lock = threading.Lock()
_loaded: dict[tuple[KernelSpec, frozenset[str]], NamedKernel] = {}
_given_bundles: list[Bundle] = []


class MissingKernel(RuntimeError):
    """No bundle has a kernel, and it cannot be compiled here."""


def load(path: str | os.PathLike[str]) -> None:
    """Use the kernels in a folder from `tvm-attn build`. They are native code: trust them as such.

    A later bundle comes before an earlier one. Kernels that are in use already stay so.
    """
    _given_bundles.insert(0, _open(Path(path)))


def bundles() -> list[Bundle]:
    """Returns the bundles in the order in which they are searched."""
    return _given_bundles + _standing_bundles()


@functools.cache
def _standing_bundles() -> list[Bundle]:
    named = filter(None, os.environ.get("TVM_ATTN_KERNELS", "").split(os.pathsep))
    folders = [Path(name) for name in named]
    if _IN_WHEEL.is_dir():
        folders.append(_IN_WHEEL)
    return [_open(folder) for folder in folders]


def _open(folder: Path) -> Bundle:
    bundle = Bundle(folder.expanduser())
    bundle.check_files()
    bundle.require_tier(current_target().tier)
    return bundle


def loaded_cpu_kernels() -> list[Kernel]:
    return [kernel.run for kernel in _loaded.values() if isinstance(kernel.run, Kernel)]


def target_of(device: Device | None) -> Target:
    return device.gpu.target if device else current_target()


def workers(device: Device | None, is_large: bool) -> Device | int:
    """Returns the GPU that a kernel runs on, or its number of threads.

    A small call gets one thread, since it takes less time than waking another.
    """
    return device or (ALL_THREADS if is_large else 1)


@functools.cache
def find_kernel(
    op: str,
    dtype: str,
    dims: tuple[int, int],
    mask: str | None,
    softcap: bool,
    target: Target,
    **more: Any,
) -> NamedKernel:
    """Returns the kernel of the spec with these fields.

    Its key is the plain values, because building a spec would add a tenth to a call's overhead.
    """
    spec = KernelSpec(
        op, dtype, *dims, target.tier, mask, softcap, modelled=target.modelled, **more
    )
    spec = spec.on_lowest_tier()
    if spec.is_cuda and dtype == "float64":
        raise TypeError("dtype: got float64 on a GPU, expected it on the CPU only")
    return _kernel(spec, target.tier, frozenset())


def _kernel(spec: KernelSpec, tier: str, needed: frozenset[str]) -> NamedKernel:
    """Returns a kernel that takes the `needed` arguments, which an older bundle's may lack."""
    with _lock:  # Threads that all miss the same kernel compile it once.
        if (spec, needed) not in _loaded:
            kernel = _from_bundle(spec, tier, needed) or NamedKernel(spec.op, _compiled(spec, tier))
            if log := os.environ.get("TVM_ATTN_RECORD"):
                kernel.observe = recorder(spec, Path(log).absolute())
            _loaded[spec, needed] = kernel
        return _loaded[spec, needed]


def _from_bundle(spec: KernelSpec, tier: str, needed: frozenset[str]) -> NamedKernel | None:
    for bundle in bundles():
        found = _best_in(bundle, spec, tier)
        taken = arguments_of(spec.op, bundle.revision)
        if found is None or not needed <= {argument.name for argument in taken}:
            continue
        if taken == arguments_of(spec.op, REVISION):
            return NamedKernel(spec.op, bundle.kernel(found))
        find_newer = functools.partial(_kernel, spec, tier)
        return OlderKernel(spec.op, bundle.kernel(found), bundle.revision, find_newer)
    return None


def _best_in(bundle: Bundle, spec: KernelSpec, tier: str) -> KernelSpec | None:
    found = bundle.best_for(spec, tier)
    return bundle.best_for(spec, without_tiles(tier)) if found and _is_refused(found) else found


def _is_refused(spec: KernelSpec) -> bool:
    """This is where a call asks Linux for AMX."""
    return spec.uses_tiles and not runs(spec.target)


def _compiled(spec: KernelSpec, tier: str) -> Run:
    if not all(map(importlib.util.find_spec, ("tvm_attn.compiler", "tvm"))):
        raise MissingKernel(_missing(spec, tier))
    with no_fork:
        from tvm_attn.compiler import cache

    if _is_refused(spec):
        spec = spec.with_fallback()[0]
    try:
        launcher = None if spec.is_cuda else cache.launcher()
        with cache.kernel_file(spec) as path:
            if launcher:
                return Kernel(path, PARAMETERS[spec.op], launcher)
            return DeviceKernel(path, spec.op)
    except cache.NoCompiler as error:
        raise MissingKernel(f"{error}. So far {_missing(spec, tier)}") from None
    except RuntimeError as error:
        raise MissingKernel(*error.args) from error


def _missing(spec: KernelSpec, tier: str) -> str:
    """Says which kernel is missing, with the command that adds it to the bundle."""
    first = next(iter(bundles()), None)
    is_wheel = first is not None and first.folder == _IN_WHEEL.resolve()
    has_every_tier = first is not None and {"generic", "avx512"} <= set(first.tiers())
    target = "x86" if has_every_tier and not spec.is_cuda else tier
    command = ["tvm-attn", "build", "--target", target]
    command += ["--spec", json.dumps(spec.as_json(with_target=False), separators=(",", ":"))]
    command += ["-o", str(first.folder) if first and not is_wheel else "kernels"]
    if is_wheel:
        command.append("--wheel")
    problem = f"no bundle has the kernel {spec.name}"
    if any(_best_in(bundle, spec, tier) for bundle in bundles()):
        problem += " with this call's options, which are newer than the bundle"
    return (
        f"{problem}, and there is no compiler here. Where tvm-attn is installed whole, add it, "
        f"with -o naming the folder of your bundle:\n{shlex.join(command)}"
    )


def _renew_lock() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
