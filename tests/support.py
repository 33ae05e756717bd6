"""Operands, comparisons and subprocesses for the tests."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import tvm_attn
from tvm_attn import reference

ROOT = Path(__file__).parent.parent
D = 32  # the head size of every test that is not about head sizes, since each size compiles


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operands(dtype="float32", B=2, H=4, Hkv=2, L=70, S=150, D=D, Dv=None, seed=0):
    shapes = (B, H, L, D), (B, Hkv, S, D), (B, Hkv, S, Dv or D)
    return [normal(shape, dtype, 3 * seed + n) for n, shape in enumerate(shapes)]


def with_gaps(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def offsets(lengths, dtype="int32"):
    return np.cumsum([0, *lengths]).astype(dtype)


def check(*inputs, op="attention", **options):
    """Run an operator, hold its output and lse to the definition, and return both."""
    out, lse = getattr(tvm_attn, op)(*inputs, **options, return_lse=True)
    assert_right(out, lse, getattr(reference, op), *inputs, **options)
    return out, lse


def assert_right(out, lse, definition, *inputs, **options):
    dtype = inputs[0].dtype
    exact, limit = reference.result_and_limit(definition, *inputs, **options)
    assert (out.dtype, out.shape) == (dtype, exact.shape)
    assert reference.distance(out, exact) <= limit
    if lse is not None:
        _, exact_lse = definition(*inputs, **options)
        tolerance = 1e-12 if dtype == np.float64 else 1e-5
        assert lse.dtype == (np.float64 if dtype == np.float64 else np.float32)
        allowed = tolerance + reference.integer_allowances(definition, *inputs, **options)[1]
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=allowed, strict=False)


def assert_same_bits(first, second):
    assert (first.dtype, first.shape) == (second.dtype, second.shape)
    assert first.tobytes() == second.tobytes()


def guarded(array, side):
    """A copy that touches an unreadable page at its "start" or its "end"."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + room - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def far_apart(array, axis):
    """A copy whose last index on `axis` lies past 2^32 elements. Untouched pages cost nothing."""
    step = (2**28 // (array.shape[axis] - 1) + 1) * 16  # aligned, so that a GPU does not copy it
    size = (step * (array.shape[axis] - 1) + array.size) * array.itemsize
    no_reserve = 0x4000
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    strides = list(np.ascontiguousarray(array).strides)
    strides[axis] = step * array.itemsize
    copy = np.ndarray(array.shape, array.dtype, memory, strides=strides)
    copy[...] = array
    return copy


def start_python(code, **environment):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, succeeds=True):
    """(stdout, stderr). A hang fails the test."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode == 0) == succeeds, errors
    return output, errors


def run_python(code, succeeds=True, **environment):
    return finish(start_python(code, **environment), succeeds)


def paged(caches, lengths, page_size, filler=np.nan):
    """Dense caches, or scales, as pools of shuffled pages, and their table. The rest is junk."""
    needed = [-(-int(length) // page_size) for length in lengths]
    table = np.full((len(lengths), max(needed) + 1), -1, np.int32)
    order = iter(np.random.default_rng(0).permutation(sum(needed) + 2))
    pools = [
        np.full((sum(needed) + 2, x.shape[1], page_size, *x.shape[3:]), filler, x.dtype)
        for x in caches
    ]
    for b, length in enumerate(lengths):
        for n, start in enumerate(range(0, length, page_size)):
            table[b, n], count = next(order), min(page_size, length - start)
            for pool, cache in zip(pools, caches, strict=True):
                pool[table[b, n], :, :count] = cache[b, :, start : start + count]
    return *pools, table


def rotary_tables(positions, pairs, dtype="float32"):
    angles = np.arange(positions)[:, None] * 1e-2 ** (np.arange(pairs) / pairs)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def assert_rounded(result, exact, dtype):
    """Right but for the arithmetic's error and one rounding to the dtype."""
    rounding = {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(dtype.name, 0)
    error = (1e-13 if dtype == np.float64 else 1e-6) * np.abs(exact).max(initial=0)
    assert (result.dtype, result.shape) == (dtype, exact.shape)
    np.testing.assert_allclose(result.astype(np.float64), exact, rtol=rounding, atol=error)
