"""Records the kernels that a run uses and their shapes, as one JSON object on each line."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tvm_attn.parameters import TYPE_CODES
from tvm_attn.runtime.calling import Arguments
from tvm_attn.spec import KernelSpec

FORMAT = 1
_SIZES = ("batch", "heads", "kv_heads", "queries", "keys")
_MOST_SHAPES = 64  # A run records at most this many shapes for each kernel.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    causal: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.kv_heads, self.queries, self.keys


def recorder(spec: KernelSpec, path: Path) -> Callable[[Arguments], None]:
    """Returns a function that records this kernel's calls in the file at `path`.

    A line that cannot be written is tried again on the next call. Only a path that is wrong from
    the start is an error.
    """
    has_shapes = spec.family != "rows" and spec.op != "linear"
    seen: set[Shape | None] = set()

    def note(shape: Shape | None) -> None:
        # Generating text makes a new length with every token, so similar ones count as one.
        kind = shape and shape._replace(
            queries=shape.queries.bit_length(), keys=shape.keys.bit_length()
        )
        if kind not in seen and len(seen) <= _MOST_SHAPES:
            _append(path, json.dumps({"format": FORMAT, "spec": spec.as_json(), "shape": shape}))
            seen.add(kind)

    def observe(arguments: Arguments) -> None:
        try:
            note(_shape_of(spec, arguments) if has_shapes else None)
        except OSError as error:
            _warn_once(path, error.strerror)

    try:
        note(None)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise ValueError(f"TVM_ATTN_RECORD: cannot write {path}: {error.strerror}") from None
    return observe


def _append(path: Path, line: str) -> None:
    """Adds the whole line or nothing, under a lock, so that processes may share the file."""
    with path.open("ab", buffering=0) as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        rest = f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with suppress(OSError):  # a device or a pipe cannot be cut
                file.truncate(size)
            raise
        finally:
            with suppress(OSError):  # closing would leave it locked by a child forked meanwhile
                fcntl.flock(file, fcntl.LOCK_UN)


@functools.cache
def _warn_once(path: Path, cause: str) -> None:
    with suppress(OSError):  # the log may be on the same full disk
        print(f"tvm-attn: TVM_ATTN_RECORD: {path} misses calls: {cause}", file=sys.stderr)


def _shape_of(spec: KernelSpec, values: Arguments) -> Shape:
    """Returns a call's shape, in which sequences of different lengths have their mean length."""
    batch, heads, kv_heads, queries, keys = (values[name] for name in _SIZES)
    if spec.is_packed:
        queries = -(-queries // max(batch, 1))
    if spec.is_packed and not spec.is_cached:
        keys = -(-keys // max(batch, 1))
    # `keys` is a cache's capacity. The lengths on a GPU cannot be read without waiting.
    if spec.family == "decode" and not spec.is_cuda:
        start, type_code, stride = values["lengths"]
        kind = ctypes.c_int32 if type_code == TYPE_CODES["int32"] else ctypes.c_int64
        stride_bytes = stride * ctypes.sizeof(kind)
        lengths = (kind.from_address(start + b * stride_bytes).value for b in range(batch))
        keys = min(max(sum(lengths) // batch + values.get("appended", 0), 0), keys)
    return Shape(batch, heads, kv_heads, queries, keys, values.get("right", 0) == 0)


def read(path: Path) -> dict[KernelSpec, list[Shape]]:
    """Returns the recorded shapes of each kernel."""
    found: dict[KernelSpec, list[Shape]] = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            if entry["format"] != FORMAT:
                raise ValueError(f"format {entry['format']}, but this release reads {FORMAT}")
            # The lines of `native/record.c` name no target.
            spec = KernelSpec.from_json({"target": "generic"} | entry["spec"])
            shapes = found.setdefault(spec, [])
            if entry["shape"]:
                shapes.append(Shape(*map(int, entry["shape"])))  # type: ignore[arg-type]
        except KeyError as error:
            raise ValueError(f"{path}:{number} is no recorded call (it lacks {error})") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}:{number} is no recorded call ({error})") from None
    if not found:
        raise ValueError(f"{path} has no recorded call")
    return found
