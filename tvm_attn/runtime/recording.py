"""A list of the kernels that a run used, and on which shapes, as one JSON object on each line."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm_attn.parameters import PARAMETERS, TYPE_CODES
from tvm_attn.spec import KernelSpec

FORMAT = 1
_SIZES = ("batch", "heads", "kv_heads", "queries", "keys")
_MOST_SHAPES = 64  # for a kernel

Run = Callable[[Any, Sequence[float]], int]  # on so many threads, or on a device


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
    seen: set[Shape | None] = set()

    def note(shape: Shape | None) -> None:
        # Generating text makes a new length with every token, so similar ones count as one.
        kind = shape and shape._replace(
            queries=shape.queries.bit_length(), keys=shape.keys.bit_length()
        )
        if kind not in seen and len(seen) <= _MOST_SHAPES:
            seen.add(kind)
            line = json.dumps({"format": FORMAT, "spec": spec.as_json(), "shape": shape})
            try:
                with path.open("ab", buffering=0) as file:
                    file.write(f"{line}\n".encode())
            except OSError as error:
                raise ValueError(
                    f"TVM_ATTN_RECORD: cannot write {path}: {error.strerror}"
                ) from None

    def run(threads: Any, values: Sequence[float]) -> int:
        note(_shape_of(spec, dict(zip(names, values, strict=True))))
        return kernel(threads, values)

    note(None)
    return kernel if spec.family == "rows" or spec.op == "linear" else run


def _shape_of(spec: KernelSpec, values: dict[str, Any]) -> Shape:
    """Sequences of several lengths count as those of the mean length."""
    batch, heads, kv_heads, queries, keys = (values[name] for name in _SIZES)
    if spec.is_packed:
        queries, keys = (-(-count // max(batch, 1)) for count in (queries, keys))
    # `keys` is a cache's capacity. The lengths on a GPU cannot be read without waiting.
    if spec.family == "decode" and not spec.is_cuda:
        kind = ctypes.c_int32 if values["lengths_type"] == TYPE_CODES["int32"] else ctypes.c_int64
        step = values["lengths_stride0"] * ctypes.sizeof(kind)
        lengths = (kind.from_address(values["lengths"] + b * step).value for b in range(batch))
        keys = min(max(sum(lengths) // batch + values["appended"], 0), keys)
    return Shape(batch, heads, kv_heads, queries, keys, values.get("right", 0) == 0)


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
