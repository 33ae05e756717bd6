"""Chooses between these kernels and PyTorch's, and counts the choices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tvm_attn.ops.lookup import MissingKernel

R = TypeVar("R")
Stock = Callable[..., Any]  # PyTorch's kernel, which takes the dispatch keys first.

FEWEST_TOKENS = 5
FEW_TOKENS = "PyTorch is faster on 4 tokens or fewer"


class Counts:
    """`calls` ran on these kernels. `reasons` counts those left to PyTorch, by why."""

    def __init__(self) -> None:
        self.calls = 0
        self.reasons: Counter[str] = Counter()

    @property
    def left(self) -> int:
        """How many calls stayed with PyTorch."""
        return self.reasons.total()

    def __repr__(self) -> str:
        lines = [f"tvm_attn took {self.calls} calls, and left {self.left} to PyTorch"]
        return "\n".join(lines + [f"{n:>8}  {why}" for why, n in self.reasons.most_common()])


COUNTS: list[Counts] = []  # These are the switches that are on.


class Left(Exception):
    """Says why a call stays with PyTorch."""


# The operators refuse with the first two, before they have written anything.
REFUSALS = TypeError, ValueError, Left
MISSING: dict[Hashable, str] = {}  # Why each of these kernels could not be had.


def count_taken() -> None:
    for counts in COUNTS:
        counts.calls += 1


def count_left(reason: object) -> None:
    for counts in COUNTS:
        counts.reasons[str(reason)] += 1


def launch(function: Callable[..., R], *arguments: Any, **options: object) -> R:
    """Calls an operator, whose first three arguments have the head sizes.

    A kernel that cannot be had is asked for only once, since that may start a compiler.
    """
    if MISSING and (why := MISSING.get(_kernel_of(function, arguments, options))):
        raise Left(why)
    try:
        return function(*arguments, **options)
    except (MissingKernel, OSError) as error:
        MISSING[_kernel_of(function, arguments, options)] = str(error)
        raise Left(error) from None


def _kernel_of(
    function: object, arguments: tuple[Any, ...], options: dict[str, object]
) -> Hashable:
    """Tells apart the calls that may need different kernels."""
    values = *arguments, *options.values()
    kinds = (x.dtype if isinstance(x, Tensor) else bool(x) for x in values)
    return function, *(x.shape[-1] for x in arguments[:3]), *kinds


def attempt(run: Callable[..., R], *arguments: object, **options: object) -> R | None:
    """Runs a kernel below autograd, and counts it. Returns None if it is PyTorch's turn."""
    try:
        with torch.no_grad():
            result = run(*arguments, **options)
    except REFUSALS as reason:
        count_left(reason)
        return None
    count_taken()
    return result


def distinct(tensor: Tensor) -> Tensor:
    """Undoes `expand`, so that work on a mask does not repeat for each head."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
