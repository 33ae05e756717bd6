"""A list of the kernels that a run used, and on which shapes, as one JSON object on each line."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm_attn.parameters import PARAMETERS
from tvm_attn.spec import KernelSpec

FORMAT = 1
_SIZES = ("batch", "heads", "kv_heads", "queries", "keys", "right")
_MOST_SHAPES = 64  # for a kernel: generating text makes a new one with every token

Run = Callable[[int, Sequence[float]], int]


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    causal: bool = False


def recorded(kernel: Run, spec: KernelSpec, path: Path) -> Run:
    """The kernel, noting its calls. Lines are appended whole, so processes may share the file."""
    names = [parameter.name for parameter in PARAMETERS[spec.op]]
    places = [names.index(x) for x in _SIZES if x in names]
    seen: set[Shape | None] = set()

    def note(shape: Shape | None) -> None:
        if shape not in seen and len(seen) <= _MOST_SHAPES:
            seen.add(shape)
            line = json.dumps({"format": FORMAT, "spec": spec.as_json(), "shape": shape})
            try:
                with path.open("ab", buffering=0) as file:
                    file.write(f"{line}\n".encode())
            except OSError as error:
                raise ValueError(
                    f"TVM_ATTN_RECORD: cannot write {path}: {error.strerror}"
                ) from None

    def run(threads: int, values: Sequence[float]) -> int:
        batch, heads, kv_heads, queries, keys, *right = (int(values[n]) for n in places)
        if spec.is_packed:  # as sequences of the mean length
            queries, keys = (-(-count // max(batch, 1)) for count in (queries, keys))
        note(Shape(batch, heads, kv_heads, queries, keys, right in ([], [0])))
        return kernel(threads, values)

    note(None)
    return kernel if spec.family == "rows" or spec.op == "linear" else run


def read(path: Path) -> dict[KernelSpec, list[Shape]]:
    found: dict[KernelSpec, list[Shape]] = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            if entry["format"] != FORMAT:
                raise ValueError(f"format {entry['format']}, but this release reads {FORMAT}")
            shapes = found.setdefault(KernelSpec.from_json(entry["spec"]), [])
            shapes += [Shape(*map(int, entry["shape"]))] if entry["shape"] else []  # type: ignore[arg-type]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}:{number} is no recorded call ({error})") from None
    if not found:
        raise ValueError(f"{path} has no recorded call")
    return found
