"""Calls a kernel with its arguments by name, in whichever revision it was built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm_attn.parameters import REVISION, arguments_of
from tvm_attn.runtime.journal import note_other_work
from tvm_attn.runtime.views import Device

Arguments = dict[str, Any]  # Each name has a number, or a tuple for a tensor or for strides.
# A loaded kernel. It takes a thread count or a device, and the values of its parameters.
Run = Callable[[Any, Sequence[float]], int]


class NamedKernel:
    """A kernel that takes its arguments by name. `observe`, if set, sees those of each call."""

    observe: Callable[[Arguments], None] | None = None

    def __init__(self, op: str, run: Run, revision: int = REVISION) -> None:
        self.run = run
        self._places: dict[str, Any] = {}
        self._zeros: list[float] = []
        for argument in arguments_of(op, revision):
            start, count = len(self._zeros), len(argument.parameters)
            self._places[argument.name] = start if count == 1 else slice(start, start + count)
            self._zeros += [0] * count

    def takes(self, name: str) -> bool:
        return name in self._places

    def __call__(self, workers: Device | int, arguments: Arguments) -> int:
        """Returns the kernel's status word."""
        if self.observe:
            self.observe(arguments)
            note_other_work()
        values, places = self._zeros.copy(), self._places
        for name, value in arguments.items():
            values[places[name]] = value
        return self.run(workers, values)


class OlderKernel(NamedKernel):
    """A stored kernel that lacks some arguments.

    A call that sets any of them goes to a newer kernel, which `find_newer` finds by their names.
    """

    def __init__(
        self, op: str, run: Run, revision: int, find_newer: Callable[[frozenset[str]], NamedKernel]
    ) -> None:
        super().__init__(op, run, revision)
        self._find_newer = find_newer
        self._lacking = {x.name for x in arguments_of(op) if x.since > revision and not x.is_check}

    def __call__(self, workers: Device | int, arguments: Arguments) -> int:
        lacking = frozenset(self._lacking.intersection(_in_use(arguments)))
        if lacking:
            return self._find_newer(lacking)(workers, arguments)
        known = {name: value for name, value in arguments.items() if self.takes(name)}
        return super().__call__(workers, known)


def _in_use(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, x in arguments.items() if (any(x) if isinstance(x, tuple) else x)]
