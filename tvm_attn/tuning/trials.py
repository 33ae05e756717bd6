"""Checks candidate kernels against the definition and times them, with the runtime alone."""

from __future__ import annotations

import ctypes
import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from tvm_attn import reference
from tvm_attn.parameters import REVISION, parameters_of
from tvm_attn.runtime import driver
from tvm_attn.runtime.cuda_tensors import allocate
from tvm_attn.runtime.device import Device, DeviceKernel, synchronize
from tvm_attn.runtime.journal import journaling, note_allocation
from tvm_attn.runtime.recording import Shape
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.problems import Problem, further_checks, problems

Candidate = Callable[[Problem], float]  # A candidate runs a problem, and returns the seconds.
_LAUNCHES = 8  # So many launches go in a row, so that the GPU does not wait for the host.


class WrongResult(RuntimeError):
    pass


class Machine(Protocol):
    """Whatever runs the candidates: this CPU, a remote one, or a GPU."""

    cpu: str  # the name of whatever runs the kernels
    threads: int

    def load(self, spec: KernelSpec, library: Path) -> Candidate: ...

    def solve(self, candidate: Candidate, problem: Problem) -> None:
        """Runs a candidate on the problem's arrays as they are now, and leaves the result there."""


class Problems:
    """The problems of one spec, on one machine."""

    def __init__(self, spec: KernelSpec, machine: Machine, shapes: Sequence[Shape] = ()) -> None:
        self.spec = spec
        self.machine = machine
        self.checked, *self.timed = problems(spec, machine.threads, shapes)
        self._checks = [(x, *x.result_and_limit()) for x in (self.checked, *further_checks(spec))]

    def admit(self, library: Path, label: object) -> Candidate:
        """Loads a candidate, and raises WrongResult unless it agrees with the definition."""
        candidate = self.machine.load(self.spec, library)
        for problem, exact, limit in self._checks:
            problem.out.view(np.uint8)[...] = 0xFF  # NaN in every float dtype
            self.machine.solve(candidate, problem)
            if not (error := reference.distance(problem.out, exact)) <= limit:
                raise WrongResult(f"{self.spec.name} with {label} is off by {error}, over {limit}")
        return candidate

    def race(self, candidates: Sequence[Candidate], rounds: Iterable[object]) -> np.ndarray:
        """Returns the seconds of each round, candidate and problem.

        A machine's speed drifts within a tenth of a second, so all candidates take a problem right
        after each other, in a random order. Decoding instead has to find its cache cold, and there
        the other problems come in between.
        """
        order = list(range(len(candidates)))
        numbers = range(len(self.timed))
        groups = [list(numbers)] if self.spec.is_cached else [[n] for n in numbers]
        generator = random.Random(0)
        for problem in self.timed:  # The first run maps the output's pages.
            candidates[0](problem)
        found = []
        for _ in rounds:
            seconds = np.empty((len(candidates), len(self.timed)))
            for group in groups:
                generator.shuffle(order)
                for who, what in itertools.product(order, group):
                    seconds[who, what] = candidates[who](self.timed[what])
            found.append(seconds)
        return np.array(found)


def typical_seconds(race: np.ndarray) -> list[float]:
    """Returns each candidate's seconds for all problems of a race, without the machine's drift.

    This is a median polish: a time is the candidate's own, times a slowness that all candidates
    share on that problem in that round.
    """
    own = np.ones(race.shape[1:])
    for _ in range(3):
        slowness = np.median(race / own, axis=1, keepdims=True)
        own = np.median(race / slowness, axis=0) * np.median(slowness, axis=0)
    return [float(x) for x in own.sum(axis=1)]


def _allocate_in_journal(device: Device, shape: tuple[int, ...], dtype: str) -> View:
    """The journal keeps a launch's memory alive for its repeats."""
    return note_allocation(allocate(device, shape, dtype))


class GpuMachine:
    """The first GPU, which runs kernels of one `revision` of the calling convention."""

    threads = 16  # This only sets the size of the built-in problems.

    def __init__(self, target: str, revision: int = REVISION) -> None:
        self.revision = revision
        self.device = Device(driver.gpu(0), 0, _allocate_in_journal)
        self.cpu = self.device.gpu.name
        if target not in ("cuda-sm80", self.device.gpu.target.tier):
            raise ValueError(f"the {self.cpu} does not run {target}")
        self._copies: WeakKeyDictionary[Problem, dict[int, View]] = WeakKeyDictionary()

    def load(self, spec: KernelSpec, library: Path) -> Candidate:
        kernel = DeviceKernel(library, spec.op, self.revision)

        def run(problem: Problem) -> float:
            given = problem.by_name | {
                name: self._address(problem, array) for name, array in problem.tensors.items()
            }
            values = [given.get(name, 0) for name, _ in parameters_of(spec.op, self.revision)]
            self.device.wait()
            # The repeats take the first launch's arguments, as a short kernel outruns Python.
            with journaling() as journal:
                if kernel(self.device, values):
                    raise ValueError(f"{spec.name} refused a shape that it was to be timed on")
            (launch,) = journal.launches
            self.device.wait()
            start = time.perf_counter()
            for _ in range(_LAUNCHES):
                launch.run(launch.words)
            synchronize()
            return (time.perf_counter() - start) / _LAUNCHES

        return run

    def solve(self, candidate: Candidate, problem: Problem) -> None:
        self._copies.pop(problem, None)
        candidate(problem)
        result = self.device.download(self._address(problem, problem.out), problem.out.nbytes)
        problem.out[...] = np.frombuffer(result, problem.out.dtype).reshape(problem.out.shape)

    def _address(self, problem: Problem, array: np.ndarray) -> int:
        """Returns the array's address on the GPU, in a copy of the whole array that it views."""
        whole = array
        copies = self._copies.setdefault(problem, {})
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if (start := whole.ctypes.data) not in copies:
            copy = copies[start] = self.device.empty((whole.nbytes,), "uint8")
            self.device.gpu.call(
                "cuMemcpyHtoDAsync_v2", copy.pointer, ctypes.c_void_p(start), whole.nbytes, 0
            )
        return copies[start].pointer + array.ctypes.data - start
