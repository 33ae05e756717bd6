"""Tells ONNX Runtime where a model's weights are, and leaves no trace in the caller's options."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from onnxruntime import SessionOptions
from onnxruntime.capi import _pybind_state

# While it is set, ONNX Runtime reads the external weights of every model from this folder.
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# This model has IR version 8, an empty graph and opset 17. Importing ONNX would take long.
_EMPTY_MODEL = bytes.fromhex("0808 3a03120167 42021011")


def entry(options: SessionOptions, key: str) -> str:
    with suppress(RuntimeError):  # ONNX Runtime raises this if there is no such entry.
        return str(options.get_session_config_entry(key))
    return ""


def weights_folder(options: SessionOptions) -> Path | None:
    folder = entry(options, _WEIGHTS_FOLDER)
    return Path(folder).absolute() if folder else None


def with_weights_in(folder: Path, options: SessionOptions) -> SessionOptions:
    """Returns a copy of the options that names the folder, and lacks their custom operators.

    An entry can never be removed, and options have no method that copies them. But a session that
    is never initialized gives a copy of those that it was made with.
    """
    profiles = options.enable_profiling
    options.enable_profiling = False  # The empty session would start a profile's file.
    try:
        session = _pybind_state.InferenceSession(options, _EMPTY_MODEL, False, False)
    finally:
        options.enable_profiling = profiles
    copy = session.session_options
    copy.enable_profiling = profiles
    copy.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
    return copy
