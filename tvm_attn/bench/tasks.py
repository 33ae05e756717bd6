"""Traces the tasks that a call makes for any number of threads, and replays them on ideal cores.

The kernels plan the call as they always do. But this thread then runs all their tasks, and notes
how long each takes and where it waits for another.
"""

from __future__ import annotations

import bisect
import ctypes
import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tvm_attn.ops.lookup import loaded_cpu_kernels
from tvm_attn.parameters import EVENTS, OBSERVER_SYMBOL
from tvm_attn.runtime.threads import set_num_threads

_Observer = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@dataclass
class Stretch:
    """A task starts, waits for a counter or publishes one, and then works for so many seconds."""

    event: int
    counter: int
    count: int
    seconds: float


@dataclass
class Launch:
    """At most so many threads take these tasks from a queue."""

    threads: int
    tasks: list[list[Stretch]] = field(default_factory=list)

    def seconds(self) -> float:
        """Returns the time until the last task ends, if each thread has a core."""
        free_at = [0.0] * self.threads
        published: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for task in self.tasks:  # A task waits only for earlier ones.
            now = heapq.heappop(free_at)
            for stretch in task:
                history = published[stretch.counter]
                if stretch.event == EVENTS["publish"]:
                    history.append((stretch.count, now))
                elif stretch.event == EVENTS["wait"]:
                    _, reached_at = history[bisect.bisect_left(history, (stretch.count,))]
                    now = max(now, reached_at)
                now += stretch.seconds
            heapq.heappush(free_at, now)
        return max(free_at)


@dataclass
class Trace:
    """A call has these launches, and spends `serial` seconds around them, Python included."""

    serial: float = 0.0
    launches: list[Launch] = field(default_factory=list)

    def stretches(self) -> list[Stretch]:
        return [stretch for launch in self.launches for task in launch.tasks for stretch in task]

    def work(self) -> float:
        """Returns the call's time on one core."""
        return self.serial + sum(stretch.seconds for stretch in self.stretches())

    def seconds(self) -> float:
        """Returns the call's time if each thread has a core."""
        return self.serial + sum(launch.seconds() for launch in self.launches)


def trace(call: Callable[[], object], threads: int, rounds: int = 1) -> Trace:
    """Traces a call whose kernels are loaded. Each of its parts gets the best time of the rounds.

    This sets the number of threads.
    """
    set_num_threads(threads)
    best, *others = (_trace_once(call) for _ in range(rounds))
    for other in others:
        best.serial = min(best.serial, other.serial)
        for stretch, again in zip(best.stretches(), other.stretches(), strict=True):
            stretch.seconds = min(stretch.seconds, again.seconds)
    return best


def _trace_once(call: Callable[[], object]) -> Trace:
    # This clock stands still while another process has the core.
    clock = time.thread_time
    events: list[tuple[int, int, int, float]] = []
    with _observing(lambda event, counter, count: events.append((event, counter, count, clock()))):
        start = clock()
        result = call()
        stop = clock()
    del result  # Freeing it is no part of the call.
    found = Trace()
    ends = [moment for *_, moment in events[1:]] + [stop]
    for (event, counter, count, moment), end in zip(events, ends, strict=False):
        if event == EVENTS["launch"]:
            found.launches.append(Launch(threads=count))
        if event == EVENTS["task"]:
            found.launches[-1].tasks.append([])
        if event not in (EVENTS["launch"], EVENTS["join"]):
            found.launches[-1].tasks[-1].append(Stretch(event, counter, count, end - moment))
    found.launches = [launch for launch in found.launches if launch.tasks]
    found.serial = stop - start - found.work()
    return found


@contextmanager
def _observing(observe: Callable[[int, int, int], None]) -> Iterator[None]:
    observer = _Observer(observe)
    libraries = [library for kernel in loaded_cpu_kernels() for library in kernel.libraries]
    for library in libraries:
        if not hasattr(library, OBSERVER_SYMBOL):
            raise RuntimeError(f"{library._name} is too old to be traced: run without its bundle")
    hooks = [ctypes.c_void_p.in_dll(library, OBSERVER_SYMBOL) for library in libraries]
    for hook in hooks:
        hook.value = ctypes.cast(observer, ctypes.c_void_p).value
    try:
        yield
    finally:
        for hook in hooks:
            hook.value = None
