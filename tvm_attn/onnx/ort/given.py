"""A caller's model, as a file or as bytes. Neither needs ONNX to be imported."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_attn.onnx.ort import wire

if TYPE_CHECKING:
    from tvm_attn.onnx.frontend.files import ModelLike


def path_or_bytes(model: ModelLike) -> Path | bytes:
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    if isinstance(model, bytes):
        return model
    import onnx

    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model: got {type(model).__name__}, expected a path or a ModelProto")
    return bytes(model.SerializeToString())


def digest_of(content: wire.Content) -> str:
    digest = hashlib.sha256()
    for chunk in wire.chunks(content, (0, len(content))):
        digest.update(chunk)
    return digest.hexdigest()
