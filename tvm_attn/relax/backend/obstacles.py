"""Gathers all that keeps a model from compiling, so that one error can list it."""

from __future__ import annotations

import re
from collections import defaultdict

_KIND = re.compile(r"\(([^()]*)\)$")  # A label ends in its operator, as in "node 'n' (Add)".


class Obstacles:
    def __init__(self) -> None:
        self._labels = defaultdict[tuple[str, str], list[str]](list)  # by operator and cause

    def __bool__(self) -> bool:
        return bool(self._labels)

    def add(self, label: str, cause: Exception | str) -> None:
        text = str(cause).removeprefix(f"{label}: ").strip().split("\n\n")[0]
        labels = self._labels["".join(_KIND.findall(label)), text]
        if label not in labels:
            labels.append(label)

    def refuse(self) -> None:
        """Raises a ValueError with a line for each operator and cause, if there is any."""
        lines = []
        for (_, cause), (first, *others) in self._labels.items():
            more = f" and {len(others)} more like it" if others else ""
            lines.append(f"{first}{more}: {cause}")
        if lines:
            raise ValueError("\n".join(lines))
