"""The GPU that the tests run on, and NumPy tests turned into tests of it."""

import ctypes
import functools
import inspect
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from numpy.lib.array_utils import byte_bounds

import tvm_attn
from tests.gpu import arrays, emulator
from tvm_attn.runtime import driver
from tvm_attn.runtime.cpu import Target

_HUGE_BYTES = 2**31
_ON_THE_HOST = ("capture", "create_block_mask")


@functools.cache
def emulated_driver():
    """None on a real GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if reason := emulator.why_not():
            pytest.skip(reason)
        return emulator.start()
    if hasattr(library, "emu_waits"):
        return library
    if library.cuInit(0):
        pytest.skip("NVIDIA's driver is here, but no GPU is")
    return None


@contextmanager
def using_gpu(target=None, waits=True):
    """The target is the GPU's own unless one is named."""
    emulated_driver()
    gpu = driver.gpu(0)
    target = target or gpu.target.tier
    if target > gpu.target.tier:
        pytest.skip(f"the {gpu.name} does not run {target}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "target", Target(target))
        patch.setenv("CUDA_LAUNCH_BLOCKING", str(int(waits)))
        yield patch


@contextmanager
def moving_arrays(target=None):
    """Every public function copies its NumPy arrays to the GPU, and the results back."""
    with using_gpu(target) as patch:
        for name in set(tvm_attn.__all__) - set(_ON_THE_HOST):
            if inspect.isfunction(function := getattr(tvm_attn, name)):
                patch.setattr(tvm_attn, name, functools.partial(_call_on_gpu, function))
        yield


def _call_on_gpu(function, *arguments, **options):
    given = {}
    _change((arguments, options), np.ndarray, lambda x: given.setdefault(id(x), x))
    if not all(x.dtype.isnative for x in given.values()):  # which no GPU has
        return function(*arguments, **options)
    if all(np.ptp(byte_bounds(x)) < _HUGE_BYTES for x in given.values()):
        return _call_with_copies(function, given, arguments, options)
    # A real GPU has to hold the gaps too, so processes take turns at these.
    with FileLock(Path(tempfile.gettempdir(), f"tvm-attn-gpu-{os.getuid()}.lock")):
        try:
            return _call_with_copies(function, given, arguments, options)
        except MemoryError:
            pytest.skip("this GPU has too little memory")
        finally:
            arrays.device().wait()


def _call_with_copies(function, given, arguments, options):
    # No library puts an element of a CUDA tensor at an odd address.
    hosts = {key: x if x.flags.aligned else x.copy() for key, x in given.items()}
    copies = dict(zip(hosts, arrays.mirrored([*hosts.values()]), strict=True))
    originals = {id(copy): given[key] for key, copy in copies.items()}
    before = options
    arguments, options = _change((arguments, options), np.ndarray, lambda x: copies[id(x)])
    originals |= {id(x): before[name] for name, x in options.items() if isinstance(x, tuple)}
    try:
        results = function(*arguments, **options)
    finally:
        for key, host in hosts.items():
            if host.flags.writeable:
                arrays.read_back(host, copies[key])
                if host is not given[key] and given[key].flags.writeable:
                    given[key][...] = host
    return _change(results, arrays.Array, arrays.Array.get, originals)


def _change(value, kind, change, known=()):
    if id(value) in known:
        return known[id(value)]
    if isinstance(value, dict):
        return {name: _change(x, kind, change, known) for name, x in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(
            [_change(x, kind, change, known) for x in value]
        )
    return change(value) if isinstance(value, kind) else value


def pretend_torch_has_gpu(patch):
    """The emulator reaches all memory, so a tensor of the CPU can pass for one on its stream 0."""
    from tvm_attn.runtime import torch_tensors

    patch.setattr(torch_tensors, "device_of", lambda _, x: torch_tensors.on_stream(x.device, 0, 0))
