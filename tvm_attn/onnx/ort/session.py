"""Loads the custom operator and its kernels, and makes the session."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import onnxruntime

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.rewrite import rewrite
from tvm_attn.relax import native
from tvm_attn.relax.site import Site
from tvm_attn.runtime.cpu import Target, current_target
from tvm_attn.runtime.threads import MAX_THREADS

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

_lock = threading.Lock()
_registered: weakref.WeakSet[Any] = weakref.WeakSet()


def make_session(model: Any, options: Any) -> Any:
    options = onnxruntime.SessionOptions() if options is None else options
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"options: got {type(options).__name__}, expected SessionOptions or None")
    source, target = files.read(model), current_target()
    threads = min(options.intra_op_num_threads or os.cpu_count() or 1, MAX_THREADS)
    with _lock:
        rewritten, report = rewrite(source, lambda site: _register(site, target, threads))
        if report.fused and options not in _registered:
            options.register_custom_ops_library(_library()._name)
            _registered.add(options)
    external = (x for x in files.tensors_of(rewritten.graph) if x.external_data)
    folders = {source.follow_links(x) for x in external} if source.path else set()
    if len(folders) > 1:
        raise ValueError(f"{source.path}: its weights are links into several folders")
    if folders:
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(*folders))
    content = rewritten.SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    session.report = report
    return session


@functools.cache
def _library() -> ctypes.CDLL:
    """From memory, under a path that lasts as long as the process."""
    descriptor = os.memfd_create("tvm_attn")
    os.write(descriptor, native.build(Path(__file__).with_name("custom_op.c"), "-ldl"))
    library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    library.tvm_attn_add_site.argtypes = c_void_p, c_char_p, c_int64, c_int64, c_void_p
    library.tvm_attn_add_site.restype = c_char_p
    return library


@functools.cache
def _register(site: Site, target: Target, threads: int) -> int:
    words, code, number = site.words(), native.kernel_code(site.spec(target)), c_int64()
    packed = (c_int64 * len(words))(*words)
    if failure := _library().tvm_attn_add_site(
        packed, code, len(code), threads, ctypes.byref(number)
    ):
        raise RuntimeError(failure.decode())
    return number.value
