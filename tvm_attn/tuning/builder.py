"""Compiles a kernel's candidates side by side, in the compiler's worker processes."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tvm_attn.compiler.workers import SHARED
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec

_MOST_WORKERS = 8  # Each holds a copy of TVM.


class Builder:
    """A build that is running at the monotonic time `end`, or when the `with` ends, is killed."""

    def __init__(self, spec: KernelSpec, end: float = math.inf) -> None:
        self._spec = spec
        self._end = end
        self._threads = ThreadPoolExecutor(min(get_num_threads(), _MOST_WORKERS))
        self._builds: dict[Decisions, Future[bytes | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end = -math.inf
        self._threads.shutdown(cancel_futures=True)

    def add(self, decisions: Decisions, latest_start: float = math.inf) -> None:
        """Queues a build, which is left out if its turn comes too late."""
        self._builds[decisions] = self._threads.submit(self._build, decisions, latest_start)

    def libraries(self) -> Iterator[tuple[Decisions, bytes]]:
        """Waits for the queued builds in order, and yields those that finish."""
        builds, self._builds = self._builds, {}
        for decisions, future in builds.items():
            if code := future.result():
                yield decisions, code

    def _build(self, decisions: Decisions, latest_start: float) -> bytes | None:
        if time.monotonic() > min(latest_start, self._end):
            return None
        job = functools.partial(_compile, self._spec, decisions)
        try:
            return SHARED.make(f"{self._spec.name}.so", job, lambda: time.monotonic() > self._end)
        except TimeoutError:
            return None


def _compile(spec: KernelSpec, decisions: Decisions, path: Path) -> None:
    from tvm_attn.compiler import build

    build.build(spec, path, decisions)
