"""Whole ONNX models on these kernels: compiled through Relax, or inside ONNX Runtime."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from tvm_attn.runtime.model.loader import Model, load
from tvm_attn.runtime.report import Report

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from tvm_attn.onnx.ort.session import Session

__all__ = ["Model", "Report", "compile", "load", "rewrite", "session"]


# These import TVM and ONNX when they are called, since `load` needs neither.
def compile(
    model: str | os.PathLike[str] | onnx.ModelProto,
    output: str | os.PathLike[str],
    target: str = "host",
    *,
    keep_cache: bool = False,
) -> Report:
    """Compile an ONNX model, with its weights, to a file that `load` opens.

    Args:
        model: a path or a `ModelProto`. The named sizes of its inputs stay dynamic.
        output: a new file, or an earlier compiled model to replace.
        target: a CPU tier, or "x86" for all of them. Compiling needs no such CPU.
        keep_cache: whether `run` is to keep the KV cache in place. The past inputs and present
            outputs then have their tokens first, and `Model.new_cache` stands for them.

    Returns:
        Which attention was fused, and which was left and why.
    """
    _require("onnx")
    from tvm_attn.onnx.compilation import compile_model

    return compile_model(model, output, target, keep_cache)


def rewrite(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    folder: str | os.PathLike[str],
    target: str = "host",
) -> Report:
    """Write a model whose attention stock ONNX Runtime runs on these kernels, from any language.

    The folder gets `model.onnx`, its external weights if it has any, and `tvm_attn_ort.so`, which
    a program passes to `register_custom_ops_library`. An earlier rewrite there is replaced, and any
    other file of those names is a ValueError.

    Args:
        model: a path, a `ModelProto` or its bytes.
        target: a CPU tier, or "x86" for all of them. Rewriting needs no such CPU.

    Returns:
        Which attention was fused, and which was left and why.
    """
    _require("onnx")
    from tvm_attn.onnx.ort.folder import write_folder

    return write_folder(model, folder, target)


def session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    options: onnxruntime.SessionOptions | None = None,
) -> Session:
    """Return an `onnxruntime.InferenceSession` whose attention runs on these kernels.

    Args:
        model: a path, a `ModelProto` or its bytes.
        options: an `onnxruntime.SessionOptions`, in which the custom operator gets registered.

    The session's `report` says which attention was fused, and which was left and why.
    """
    _require("onnx", "onnxruntime")
    from tvm_attn.onnx.ort.session import make_session

    return make_session(model, options)


def _require(*packages: str) -> None:
    if not importlib.util.find_spec("tvm_attn.compiler"):
        raise ImportError(
            "the runtime wheel only loads compiled models; this needs tvm-attn itself"
        )
    for name in packages:
        if not importlib.util.find_spec(name):
            raise ImportError(f'this needs the package {name}: pip install "tvm-attn[onnx]"')
