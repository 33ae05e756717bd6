"""A compiled model's index, which tells the C API what the manifest tells Python.

It is made of the 64-bit words of the structs in `native/module/model.c`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_attn.parameters import dlpack_type
from tvm_attn.runtime.model.container import Blobs

_DYNAMIC = -1  # as a declared size
_NO_REGISTER = -1


def add_index(blobs: Blobs, manifest: Mapping[str, Any]) -> int:
    """Adds the index to the blobs, and returns its offset."""

    @functools.cache
    def text(value: str) -> int:
        return blobs.add(np.frombuffer(value.encode() + b"\0", np.uint8))

    def words(values: Sequence[Any]) -> int:
        return blobs.add(np.array(values, np.int64))

    def table(rows: Sequence[Sequence[int]]) -> list[int]:
        return [words(rows), len(rows)]

    def port(one: Mapping[str, Any], registers: Sequence[int | None]) -> list[int]:
        rank = len(registers)
        declared = one["declared"] if len(one["declared"]) == rank else [None] * rank
        sizes = [x if isinstance(x, int) else _DYNAMIC for x in declared]
        code, bits = dlpack_type(one["dtype"])
        dtype = code | bits << 8 | 1 << 16  # A DLDataType has a code, bits and lanes.
        places = [_NO_REGISTER if x is None else x for x in registers]
        name, pause = text(one["name"]), one.get("pause", 0)
        return [name, dtype, rank, words(sizes), words(places), one["address"], pause]

    index = [text(manifest["machine"]), text(manifest["tier"])]
    index += [manifest["driver"], manifest["slots"], manifest["alignment"]]
    index += [*manifest["plan"], *manifest["registers"], *table(manifest["kernels"])]
    index += table([(text(label), position) for position, label in manifest["labels"].items()])
    index += table([port(x, x["sizes"]) for x in manifest["inputs"]])
    index += table([port(x, x["shape"]) for x in manifest["outputs"]])
    return words(index)
