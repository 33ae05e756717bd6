"""Repeats an operator's launch on new tensors, without the Python that prepared it.

In decoding, a layer makes the same two calls in every step, and only the addresses and contents of
the tensors change. Checking and describing them anew would take a tenth of a small model's step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvm_attn.runtime.calling import LAUNCHES, Launch


class Replay:
    """Calls a function of CPU tensors, whose one operator writes its result into some of them.

    A call with the last one's shapes, strides, dtypes and options repeats its launch. The kernel
    still checks the contents: slots, pages, lengths and offsets. The caller answers for the rest,
    which is that the tensors do not overlap and need no gradient.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._signature: object = None
        self._launch: Launch | None = None
        self._places: list[tuple[int, int]] = []

    def __call__(self, *tensors: torch.Tensor, **options: Any) -> None:
        signature = [(x.shape, x.stride(), x.dtype) for x in tensors], options
        if self._launch and signature == self._signature:
            kernel, workers, values = self._launch
            values = values.copy()
            for place, number in self._places:
                values[place] = tensors[number].data_ptr()
            if not kernel.run(workers, values):
                return
            # The kernel has refused before it wrote anything, and the operator will say why.
        launches: list[Launch] = []
        token = LAUNCHES.set(launches)
        try:
            self._function(*tensors, **options)
        finally:
            LAUNCHES.reset(token)
        places = _places_of(tensors, launches[0]) if len(launches) == 1 else None
        self._signature = signature
        self._launch = launches[0] if places else None
        self._places = places or []


def _places_of(tensors: Sequence[torch.Tensor], launch: Launch) -> list[tuple[int, int]] | None:
    """Pairs each address among the launch's values with the number of its tensor.

    Returns None unless the launch used just these tensors. Any other address may be that of a copy
    or a table, which was freed after the call.
    """
    numbers: dict[float, int] = {x.data_ptr(): number for number, x in enumerate(tensors)}
    addresses = {
        place: launch.values[place]
        for place, parameter in enumerate(launch.kernel.parameters)
        if parameter.kind == "pointer" and launch.values[place]
    }
    if len(numbers) < len(tensors) or set(addresses.values()) != set(numbers):
        return None
    return [(place, numbers[address]) for place, address in addresses.items()]
