"""A journal of all that one call does, from which `ops/replay.py` can do it again."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

V = TypeVar("V")


class Launch(NamedTuple):
    """`run` takes a copy of `words`, and returns 0 unless it is refused or fails."""

    run: Callable[[array[int]], int]
    words: array[int]
    addresses: Sequence[int]  # the places of the words that may point to a tensor


@dataclass
class Journal:
    launches: list[Launch] = field(default_factory=list)
    # These are views. They stay alive, so that no two of them get the same address.
    allocated: list[Any] = field(default_factory=list)
    written: list[object] = field(default_factory=list)  # the caller's tensors
    is_repeatable: bool = True


# A call is noted while this holds a journal.
JOURNAL: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextmanager
def journaling() -> Iterator[Journal]:
    journal = Journal()
    token = JOURNAL.set(journal)
    try:
        yield journal
    finally:
        JOURNAL.reset(token)


def note_launch(
    run: Callable[[array[int]], int], words: array[int], addresses: Sequence[int]
) -> None:
    if journal := JOURNAL.get():
        journal.launches.append(Launch(run, words, addresses))


def note_allocation(view: V) -> V:
    if journal := JOURNAL.get():
        journal.allocated.append(view)
    return view


def note_write(tensor: object) -> None:
    if journal := JOURNAL.get():
        journal.written.append(tensor)


def note_other_work() -> None:
    """Says that the call does more than launch kernels, as when Python reads a tensor's values."""
    if journal := JOURNAL.get():
        journal.is_repeatable = False
