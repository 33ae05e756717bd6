"""Loads the custom operator and its kernels, and makes the session."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path

import onnx
from onnxruntime import InferenceSession, SessionOptions

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.attributes import DOMAIN, KernelKey, kernel_key
from tvm_attn.onnx.ort.options import weights_folder, with_weights_in
from tvm_attn.onnx.ort.rewrite import rewrite
from tvm_attn.relax import native
from tvm_attn.runtime import memory_library
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.report import Report
from tvm_attn.runtime.threads import MAX_THREADS
from tvm_attn.spec import KernelSpec

_KNOWN_DOMAINS = {"", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", DOMAIN}

_lock = threading.Lock()
_registered: weakref.WeakSet[SessionOptions] = weakref.WeakSet()
_loaded: dict[KernelKey, KernelSpec] = {}


class Session(InferenceSession):
    report: Report
    _given_options: SessionOptions

    def get_session_options(self) -> SessionOptions:
        """Return the caller's options, which name no weights and so suit another model."""
        return self._given_options


def make_session(model: files.ModelLike, options: SessionOptions | None) -> Session:
    given = SessionOptions() if options is None else options
    if not isinstance(given, SessionOptions):
        raise TypeError(f"options: got {type(given).__name__}, expected SessionOptions or None")
    source = files.read(model, weights_folder(given))
    with _lock:
        rewritten, report = rewrite(source, min(max(given.intra_op_num_threads, 0), MAX_THREADS))
        used = given if weights_folder(given) else _locate_weights(source, rewritten, given)
        for node in files.nodes_of(rewritten.graph):
            if node.domain == DOMAIN:
                _load_kernel(kernel_key(node))
                _register(given)
                _register(used)
    session = Session(rewritten.SerializeToString(), used, providers=["CPUExecutionProvider"])
    session.report = report
    session._given_options = given
    return session


def _locate_weights(
    source: files.Source, model: onnx.ModelProto, options: SessionOptions
) -> SessionOptions:
    """Returns options with which ONNX Runtime finds the external weights of `model`."""
    external = [x for x in files.tensors_of(model.graph) if x.external_data]
    if not external:
        return options
    if not {files.domain_of(x) for x in files.nodes_of(model.graph)} <= _KNOWN_DOMAINS:
        # Only the caller's own options have the caller's operators, so the weights move inside.
        for tensor in external:
            tensor.CopyFrom(onnx.numpy_helper.from_array(source.array(tensor), tensor.name))
        return options
    folders = {source.follow_links(x) for x in external}
    if len(folders) > 1:
        raise ValueError(f"{source.path}: its weights are links into several folders")
    return with_weights_in(folders.pop(), options)


def _register(options: SessionOptions) -> None:
    if options not in _registered:
        options.register_custom_ops_library(_library()._name)
        _registered.add(options)


@functools.cache
def _library() -> ctypes.CDLL:
    library = memory_library.load(native.build(Path(__file__).with_name("custom_op.c")))
    library.tvm_attn_add_kernel.argtypes = c_void_p, c_char_p, c_int64
    library.tvm_attn_add_kernel.restype = c_char_p
    return library


def _load_kernel(key: KernelKey) -> None:
    spec = key.spec(current_target())
    if _loaded.get(key) != spec:
        code = native.kernel_code(spec)
        if failure := _library().tvm_attn_add_kernel((c_int64 * len(key))(*key), code, len(code)):
            raise RuntimeError(failure.decode())
        _loaded[key] = spec
