"""The little of protobuf's encoding that moves weights between files without parsing them."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

Content: TypeAlias = bytes | mmap.mmap
Span: TypeAlias = tuple[int, int]  # the start and the end of some bytes of a model

# These are the numbers of fields in onnx.proto.
MODEL_GRAPH = 7
GRAPH_INITIALIZER = 5
TENSOR_NAME = 8
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_CHUNK_BYTES = 1 << 20


class Field(NamedTuple):
    number: int
    start: int  # of its tag
    body: Span


def mapped(path: Path) -> Content:
    """The mapping lasts until it is closed, or as long as any array in it."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:  # An empty file or a pipe cannot be mapped.
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def opened(model: Path | bytes) -> AbstractContextManager[Content]:
    content = model if isinstance(model, bytes) else mapped(model)
    return nullcontext(content) if isinstance(content, bytes) else content


def chunks(content: Content, span: Span) -> Iterator[bytes]:
    """Gives the bytes piece by piece, and keeps none of a file's pages in this process."""
    start, stop = span
    for at in range(start, stop, _CHUNK_BYTES):
        yield content[at : min(at + _CHUNK_BYTES, stop)]
        if isinstance(content, mmap.mmap):
            content.madvise(mmap.MADV_DONTNEED)


def fields(content: Content, span: Span) -> Iterator[Field]:
    """Gives the fields of a message. It raises ValueError if the bytes are none."""
    at, stop = span
    while at < stop:
        tag, body = _varint(content, at, stop)
        kind = tag & 7
        if kind == _SIZED:
            size, body = _varint(content, body, stop)
            end = body + size
        elif kind == _VARINT:
            _, end = _varint(content, body, stop)
        elif kind in (_FIXED_64, _FIXED_32):
            end = body + (8 if kind == _FIXED_64 else 4)
        else:
            raise ValueError("a field is of no known kind")
        if end > stop:
            raise ValueError("a field is cut off")
        yield Field(tag >> 3, at, (body, end))
        at = end


def sized(number: int, body: bytes, more: int = 0) -> bytes:
    """Encodes a field, of whose body `more` bytes are still to follow."""
    return _encoded(number << 3 | _SIZED) + _encoded(len(body) + more) + body


def write_model(
    file: BinaryIO, model: bytes, content: Content, weights: Mapping[str, Span]
) -> None:
    """Writes the model, and adds the tensors that lie in `content` to its initializers.

    A parser merges a message that comes several times, and takes the last of several names.
    """
    file.write(model)
    for name, (start, stop) in weights.items():
        naming = sized(TENSOR_NAME, name.encode())
        size = stop - start + len(naming)
        file.write(sized(MODEL_GRAPH, sized(GRAPH_INITIALIZER, b"", size), size))
        file.writelines(chunks(content, (start, stop)))
        file.write(naming)


def _varint(content: Content, start: int, stop: int) -> tuple[int, int]:
    value = 0
    for n, byte in enumerate(content[start : min(start + 10, stop)]):
        value |= (byte & 127) << 7 * n
        if byte < 128:
            return value, start + n + 1
    raise ValueError("a number is cut off")


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value >= 128:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])
