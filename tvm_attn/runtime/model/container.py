"""A compiled model's file: the driver's shared library, blobs, a manifest and a trailer."""

from __future__ import annotations

import hashlib
import json
import os
import struct
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_attn.runtime.dlpack import aligned_empty

FORMAT = 1
ALIGNMENT = 64
MAGIC = b"tvm-attn model\0\0"
INDEX_MAGIC = b"tvm-attn index 1"
_ELF = b"\x7fELF"
_TRAILER = struct.Struct("<Q32sQ16s")  # the manifest's offset, digest of all before, format, magic
_FOOTER = struct.Struct("<QQ32x16s")  # the index's offset, a checksum for C, magic


class Parts(NamedTuple):
    """A blob that is made piece by piece while the file is written, and so is never held whole."""

    nbytes: int
    arrays: Iterable[np.ndarray]


class Blobs:
    """Arrays, each at an aligned offset."""

    def __init__(self) -> None:
        self.contents = list[Parts]()
        self.size = 0

    def add(self, content: np.ndarray | Parts) -> int:
        offset = self.size
        parts = content if isinstance(content, Parts) else Parts(content.nbytes, [content])
        self.contents.append(parts)
        self.size += content.nbytes + -content.nbytes % ALIGNMENT
        return offset


def write(path: Path, blobs: Blobs, manifest: dict[str, Any], index: int) -> None:
    """Writes the file by a rename, so that the path never holds a part of a model.

    `index` is the offset of the blob that the C API reads in place of the manifest.
    """
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    digest = hashlib.sha256()
    checksum = zlib.adler32(b"")
    try:
        with partial.open("wb") as file:

            def put(content: bytes | memoryview) -> None:
                nonlocal checksum
                checksum = zlib.adler32(content, checksum)
                digest.update(content)
                file.write(content)

            for blob in blobs.contents:
                for array in blob.arrays:
                    put(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                put(bytes(-blob.nbytes % ALIGNMENT))
            put(_FOOTER.pack(index, checksum + index, INDEX_MAGIC))
            put(json.dumps(manifest).encode())
            file.write(_TRAILER.pack(blobs.size + _FOOTER.size, digest.digest(), FORMAT, MAGIC))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_model(path: Path) -> bool:
    """Whether the file ends as a compiled model of any format does."""
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - len(MAGIC), 0))
        return file.read() == MAGIC


def read(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns the file's bytes, after checking their digest, and its manifest."""
    with path.open("rb") as file:
        start = file.read(len(_ELF))
        size = os.fstat(file.fileno()).st_size - _TRAILER.size
        file.seek(max(size, 0))
        offset, digest, version, magic = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
        if magic != MAGIC:
            cut = "it is cut off, or is some other library" if start == _ELF else "it is no library"
            raise ValueError(f"{path} is not a model from `tvm-attn compile`: {cut}")
        if version != FORMAT:
            raise ValueError(f"{path} has format {version}, and this release reads up to {FORMAT}")
        content = aligned_empty((max(size, 0),), np.dtype(np.uint8))
        file.seek(0)
        file.readinto(content.data)
    try:
        if hashlib.sha256(content.data).digest() == digest:
            return content, json.loads(content[offset:].tobytes())
    except ValueError:
        pass
    raise ValueError(f"{path} is damaged: it does not match its checksum")
