"""How many trials and how much time a kernel gets."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

# These are the points of a kernel's share of the time at which its stages should be over.
_LAST_BUILD_STARTS = 0.6
_BUILDS_END = 0.8
_TRIALS_END = 0.85


class OutOfTime(Exception):
    """The command's time is over, and this kernel has no winner yet."""


class Budget:
    """A kernel aims at its `share` of seconds, from now on.

    It may take longer for one trial and a short final, but never passes the monotonic time `end`.
    """

    def __init__(self, trials: int | None, share: float = math.inf, end: float = math.inf) -> None:
        now = time.monotonic()
        self.trials = trials or math.inf
        self.last_build_starts = now + _LAST_BUILD_STARTS * share
        # Builds are killed only for the sake of `end`, as a new worker takes seconds to start.
        self.builds_end = end - (1 - _BUILDS_END) * share if end < math.inf else end
        self.trials_end = now + _TRIALS_END * share
        self.final_ends = now + share
        self._end = end

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise OutOfTime

    def rounds(self, fewest: int, most: int, until: float) -> Iterator[int]:
        """Counts a race's rounds. Those past the fewest have to fit before `until`."""
        start = time.monotonic()
        for done in range(most):
            now = time.monotonic()
            next_end = now + (now - start) / max(done, 1)
            if done >= fewest and next_end > min(until, self._end):
                return
            if next_end > self._end:
                raise OutOfTime
            yield done
