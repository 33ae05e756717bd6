"""Repeats a checked call on new tensors, without the Python that checked and prepared it.

The checks depend on a call's layout: its options, and its tensors' shapes, strides and dtypes. The
kernels check the contents. So a call with a known layout needs only the earlier one's launches,
with its own addresses in them. Whatever is unusual, such as a refusal, takes the whole path.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tvm_attn.ops.dispatch import is_plain_eager
from tvm_attn.ops.lookup import target_of
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.device import Device, has_reports
from tvm_attn.runtime.journal import JOURNAL, Journal, Launch, journaling
from tvm_attn.runtime.tensors import Tensor, View, describe
from tvm_attn.runtime.views import address_of

P = ParamSpec("P")
R = TypeVar("R")

_MOST_LAYOUTS = 256  # A function forgets all its layouts once it has seen so many.
_SCRATCH_ALIGNMENT = 256
_NOT_RUN: Any = object()
_SIMPLE = frozenset([bool, int, float, str, type(None)])


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """Makes an operator repeat its launches for calls with a layout that it has seen twice."""
    layouts = _Layouts()

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        torch: Any = sys.modules.get("torch")
        if (torch and not is_plain_eager(torch)) or JOURNAL.get():
            return function(*arguments, **options)
        settings: list[object] = [*options]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        plain = torch and torch.Tensor
        values: tuple[Any, ...] = (*arguments, *options.values()) if options else arguments
        for x in values:
            kind = type(x)
            # PyTorch's guards would end the process at a tensor that has no strides.
            if kind is plain and not x.is_nested:
                try:
                    addresses.append(x.data_ptr())
                except RuntimeError:  # It is sparse.
                    return function(*arguments, **options)
                tensors.append(x)
            elif kind is np.ndarray:
                addresses.append(address_of(x))
                tensors.append(x)
            elif kind in _SIMPLE:
                settings += len(tensors), kind, x  # True equals 1, but is not always as good.
            elif kind is tuple and _SIMPLE.issuperset(map(type, x)):
                settings += len(tensors), x, *map(type, x)
            else:
                return function(*arguments, **options)
        settings.append(len(tensors))
        # A model's layers make the same call in a row, and PyTorch's guards tell that fastest.
        last_settings, has_last_layout, replay = layouts.last
        is_last = settings == last_settings and has_last_layout(*tensors)
        # The guards know nothing of streams.
        if not is_last or (device := replay.device_of(tensors)) is not replay.device:
            replay = layouts.find(settings, tensors)
            device = replay.device_of(tensors) if replay else None
        if replay and (result := replay.run(device, tensors, addresses)) is not _NOT_RUN:
            return result
        if replay is False:
            return function(*arguments, **options)
        with journaling() as journal:
            result = function(*arguments, **options)
        layouts.learn(settings, journal, tensors, result)
        return result

    return call


class _Layouts:
    """The replays of one function.

    A layout maps to its replay, to None if its next call is to keep a journal, or to False if it
    cannot be replayed.
    """

    def __init__(self) -> None:
        self._replays: dict[Hashable, Replay | Literal[False] | None] = {}
        self.last: tuple[list[object] | None, Any, Any] = None, None, None

    def find(self, settings: list[object], tensors: list[Tensor]) -> Replay | Literal[False] | None:
        key = _layout(settings, tensors)
        if key is None:
            return False
        replay = self._replays.get(key, _NOT_RUN)
        if replay is _NOT_RUN:
            if len(self._replays) >= _MOST_LAYOUTS:
                self._replays.clear()
            self._replays[key] = None
            return False
        if replay and replay.guard:
            self.last = settings, replay.guard, replay
        return replay

    def learn(
        self, settings: list[object], journal: Journal, tensors: list[Tensor], result: object
    ) -> None:
        self.last = None, None, None
        key = _layout(settings, tensors)
        try:
            self._replays[key] = Replay(journal, tensors, result)
        except _NotRepeatable:
            self._replays[key] = False


def _layout(settings: list[object], tensors: list[Tensor]) -> Hashable:
    """Returns None for a call with a tensor that needs a gradient, or is unusual."""
    layout = settings.copy()
    for x in tensors:
        if type(x) is np.ndarray:
            layout += x.shape, x.strides, x.dtype
        elif own := _torch_tensors().layout_of(x):
            layout += own
        else:
            return None
    return tuple(layout)


@functools.cache
def _torch_tensors() -> Any:
    from tvm_attn.runtime import torch_tensors

    return torch_tensors


class _NotRepeatable(Exception):
    pass


class _Distance(NamedTuple):
    """`is_near` says whether the second address less the first has to be between the bounds."""

    first: int
    second: int
    low: int
    high: int
    is_near: bool


class Replay:
    """The launches of one call.

    Its blocks of memory are numbered: the caller's tensors, then the new results, and last one
    block for all temporaries.
    """

    def __init__(self, journal: Journal, tensors: list[Tensor], result: Any) -> None:
        if not journal.is_repeatable or not journal.launches:
            raise _NotRepeatable
        views = [describe("a tensor", x) for x in tensors]
        # An empty tensor has no address, and that of a view's own copy is not the tensor's.
        if any(0 in x.shape or not x.is_original() for x in views):
            raise _NotRepeatable
        has_torch = [type(x) is not np.ndarray for x in tensors]
        self._torch: Any = _torch_tensors() if any(has_torch) else None
        self.guard = _torch_tensors().guard_for(tensors) if all(has_torch) else None
        self._starts_with_torch = has_torch[0]
        self.device = device = views[0].device
        self._target = target_of(device)
        self._misalignments = [x.pointer % ALIGNMENT for x in views]
        written = [_number_of(x, tensors) for x in journal.written]
        self._arrays = [n for n in written if type(tensors[n]) is np.ndarray]
        self._versioned = [n for n in written if n not in self._arrays]
        self._distances = _distances(views, written)
        self._is_tuple = type(result) is tuple
        returned = () if result is None else result if self._is_tuple else (result,)
        new = [x for x in journal.allocated if any(x.tensor is one for one in returned)]
        self._makers = [x.maker() for x in new]
        self._returned = [_number_of(x, [*tensors, *(one.tensor for one in new)]) for x in returned]
        blocks = [(view, number, 0) for number, view in enumerate(views + new)]
        self._scratch_bytes = 0
        for view in journal.allocated:
            if view not in new:
                blocks.append((view, len(views) + len(new), self._scratch_bytes))
                size = view.span()[1] - view.pointer
                self._scratch_bytes += size + -size % _SCRATCH_ALIGNMENT
        self._launches = [(x.run, x.words, _patches(x, blocks)) for x in journal.launches]

    def device_of(self, given: list[Tensor]) -> Device | None:
        """Returns the call's GPU with its current stream, or None for the CPU."""
        return self._torch.device_of("q", given[0]) if self._starts_with_torch else None

    def run(self, device: Device | None, given: list[Tensor], addresses: list[int]) -> Any:
        """Returns the call's result, or _NOT_RUN if it has to take the whole path."""
        if device or self.device:
            if not self._suits_gpu(device, addresses):
                return _NOT_RUN
        elif current_target() is not self._target:
            return _NOT_RUN
        # These are the checks that a layout does not settle.
        if 0 in addresses or (
            self._arrays and not all(given[n].flags.writeable for n in self._arrays)
        ):
            return _NOT_RUN
        for first, second, low, high, is_near in self._distances:
            if (low < addresses[second] - addresses[first] < high) is not is_near:
                return _NOT_RUN
        tensors = given.copy()
        for make, address in self._makers:
            tensors.append(new := make())
            addresses.append(address(new))
        if size := self._scratch_bytes:
            scratch: Any = device.empty((size,), "uint8") if device else np.empty(size, np.uint8)
            addresses.append(scratch.pointer if device else address_of(scratch))
        for run, template, patches in self._launches:
            words = template[:]
            for place, number, offset in patches:
                words[place] = addresses[number] + offset
            if run(words):
                return _NOT_RUN
        if self._versioned:
            self._torch.mark_written([tensors[n] for n in self._versioned])
        if self._is_tuple:
            return tuple([tensors[n] for n in self._returned])
        return tensors[self._returned[0]] if self._returned else None

    def _suits_gpu(self, device: Device | None, addresses: list[int]) -> bool:
        """A call that waits, or follows a refused one, has an error to look for."""
        if not device or device is not self.device or device.gpu.target is not self._target:
            return False
        is_aligned_alike = [x % ALIGNMENT for x in addresses] == self._misalignments
        return is_aligned_alike and not has_reports(device.gpu) and not device.waits


def _number_of(tensor: object, tensors: list[Tensor]) -> int:
    for number, one in enumerate(tensors):
        if one is tensor:
            return number
    raise _NotRepeatable


def _distances(views: list[View], written: list[int]) -> list[_Distance]:
    """Tensors whose spans meet have to keep their distance, since an address may belong to either.

    A tensor that is written has to stay clear of all the others.
    """
    found = []
    for (first, a), (second, b) in itertools.combinations(enumerate(views), 2):
        distance = b.pointer - a.pointer
        (a_start, a_stop), (b_start, b_stop) = a.span(), b.span()
        low, high = distance + a_start - b_stop, distance + a_stop - b_start
        if low < distance < high:
            found.append(_Distance(first, second, distance - 1, distance + 1, is_near=True))
        elif first in written or second in written:
            found.append(_Distance(first, second, low, high, is_near=False))
    return found


def _patches(launch: Launch, blocks: list[tuple[View, int, int]]) -> list[tuple[int, int, int]]:
    """Returns the place of each address among the words, its block's number and its offset there.

    Each of `blocks` is a tensor, with the number of its block and its offset there.
    """
    patches = []
    for place in launch.addresses:
        if address := launch.words[place]:
            for view, number, offset in blocks:
                start, stop = view.span()
                if start <= address < stop:
                    patches.append((place, number, offset + address - view.pointer))
                    break
            else:
                raise _NotRepeatable
    return patches
