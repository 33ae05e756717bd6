"""What this machine can do at best: its multiply-add peak and its read bandwidth."""

from __future__ import annotations

import ctypes
import itertools
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tvm_attn.bench.cases import Counted
from tvm_attn.compiler.link import link
from tvm_attn.tiers import TIERS, Tier

_FLAGS = {32: ["-mavx2", "-mfma"], 64: ["-mavx512f", "-mfma"]}
_READ_BYTES = 2**30  # well past any CPU's caches
_REPEATS = 5


class Limits:
    """Operations and bytes per second. Each is the best of measurements beside the cases."""

    def __init__(self, tier: str, threads: int) -> None:
        self.tier, self.threads = TIERS[tier], threads
        self.peaks: dict[str, float] = {}
        self._libraries = {dot: _load(self.tier, dot) for dot in {False, self.tier.bf16_dot}}
        self._shares = np.ones((threads, _READ_BYTES // threads // 64 * 64), np.uint8)
        rates = {way: self._read(*way) for way in itertools.product((1, 2, 4), (0, 4096))}
        self._best_way = max(rates, key=rates.__getitem__)
        self.bandwidth = rates[self._best_way]

    def measure_beside(self, case: Counted) -> None:
        library = self._libraries[self.tier.bf16_dot and case.dtype == "bfloat16"]
        dtype = _computed_in(case)
        loop = library.multiply_add_integers if dtype == "uint8" else library.multiply_add
        self.peaks[dtype] = max(self._rate(lambda _: loop()), self.peaks.get(dtype, 0))
        if case.group in ("decode", "serving"):
            self.bandwidth = max(self.bandwidth, self._read(*self._best_way))

    def seconds(self, case: Counted) -> float:
        return max(
            case.flops() / self.peaks[_computed_in(case)], case.bytes_read() / self.bandwidth
        )

    def _read(self, streams: int, bytes_ahead: int) -> float:
        read, shares = self._libraries[False].read_all, self._shares
        read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
        return self._rate(
            lambda n: read(shares[n].ctypes.data, shares[n].size, streams, bytes_ahead)
        )

    def _rate(self, work: Callable[[int], float]) -> float:
        rates = []
        with ThreadPoolExecutor(self.threads) as pool:
            for _ in range(_REPEATS):
                start = time.perf_counter()
                done = sum(pool.map(work, range(self.threads)))
                rates.append(done / (time.perf_counter() - start))
        return max(rates)


def _computed_in(case: Counted) -> str:
    return "uint8" if case.stored == "uint8" else case.dtype


def _load(tier: Tier, bf16_dot: bool) -> ctypes.CDLL:
    flags = [*_FLAGS.get(tier.vector_bytes, []), f"-DVECTOR_BYTES={tier.vector_bytes}"]
    flags += ["-O3", "-ffp-contract=fast"]
    features = {"BF16_DOT": bf16_dot, "BYTE_DOT": tier.byte_dot, "TILES": tier.tiles}
    flags += [f"-D{name}" for name, is_used in features.items() if is_used]
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        path = Path(folder, "limits.so")
        link(Path(__file__).with_name("limits.c"), path, *flags)
        library = ctypes.CDLL(str(path))
    for loop in (library.multiply_add, library.multiply_add_integers, library.read_all):
        loop.restype = ctypes.c_double
    return library
