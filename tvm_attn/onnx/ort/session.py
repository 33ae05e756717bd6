"""Makes a session from a rewritten model in the cache, and the weights of the original."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from onnxruntime import InferenceSession, SessionOptions

from tvm_attn.onnx.ort import wire
from tvm_attn.onnx.ort.given import digest_of, path_or_bytes
from tvm_attn.onnx.ort.library import Library
from tvm_attn.onnx.ort.options import entry, weights_folder, with_weights_in
from tvm_attn.onnx.ort.plans import Origin, Plan, plan_for
from tvm_attn.runtime import memory_library
from tvm_attn.runtime.threads import MAX_THREADS

if TYPE_CHECKING:
    from tvm_attn.onnx.frontend.files import ModelLike

# With "BNHS" here, ONNX Runtime transposes V around its own GroupQueryAttention.
_VALUE_LAYOUT = "session.gqa_value_layout"

_lock = threading.Lock()
_registered: weakref.WeakKeyDictionary[SessionOptions, set[str]] = weakref.WeakKeyDictionary()


class Session(InferenceSession):
    def __init__(
        self, model: Path | bytes, content: wire.Content, plan: Plan, options: SessionOptions
    ) -> None:
        """`content` is what the plan was made from."""
        self.report = plan.report
        self._given_options = options
        self._original = model if plan.weights else b""
        self._plan = plan
        self._content: wire.Content | None = content
        graph, used = _with_external_weights(plan, options)
        with _lock:
            _register(plan.library, options)
            _register(plan.library, used)
        super().__init__(graph, used, providers=["CPUExecutionProvider"], enable_fallback=False)
        self._content = None

    def get_session_options(self) -> SessionOptions:
        """Return the caller's options, which name no weights and so suit another model."""
        return self._given_options

    def _create_inference_session(self, *arguments: object) -> None:
        """Gives ONNX Runtime the graph and its inner weights as a file, which it reads once.

        It would keep bytes for good. If it mapped the weights from the model's own file, a session
        would go wrong when that is saved again. `set_providers` comes through here too.
        """
        if not self._plan.weights:
            super()._create_inference_session(*arguments)
            return
        with tempfile.TemporaryFile(prefix="tvm-attn-") as file:
            with self._opened() as content:
                wire.write_model(file, self._model_bytes, content, self._plan.weights)
            file.flush()
            self._model_path = f"/proc/self/fd/{file.fileno()}"
            super()._create_inference_session(*arguments)

    @contextmanager
    def _opened(self) -> Iterator[wire.Content]:
        if self._content is not None:
            yield self._content
            return
        with wire.opened(self._original) as content:
            if digest_of(content) != self._plan.digest:
                raise ValueError("the model's file has changed; make a new session")
            yield content


def make_session(model: ModelLike, options: SessionOptions | None) -> Session:
    options = SessionOptions() if options is None else options
    if not isinstance(options, SessionOptions):
        raise TypeError(f"options: got {type(options).__name__}, expected SessionOptions or None")
    given = path_or_bytes(model)
    threads = min(max(options.intra_op_num_threads, 0), MAX_THREADS)
    with wire.opened(given) as content:
        with _lock:
            plan = plan_for(Origin(given, weights_folder(options)), content, threads)
        has_cache = any(x.is_cached for x in plan.library.specs)
        if has_cache and (layout := entry(options, _VALUE_LAYOUT)) not in ("", "BNSH"):
            raise ValueError(f"options: got {layout!r} for {_VALUE_LAYOUT}, expected 'BNSH'")
        return Session(given, content, plan, options)


def _with_external_weights(plan: Plan, options: SessionOptions) -> tuple[bytes, SessionOptions]:
    """Returns the graph and options with which ONNX Runtime finds the external weights."""
    if not plan.folder:
        return plan.graph, options
    if not plan.has_foreign_operators:
        return plan.graph, with_weights_in(Path(plan.folder), options)
    # Only the caller's own options have the caller's operators, so the weights move inside.
    import onnx

    model = onnx.ModelProto.FromString(plan.graph)
    onnx.load_external_data_for_model(model, plan.folder)
    return model.SerializeToString(), options


def _register(library: Library, options: SessionOptions) -> None:
    domains = _registered.setdefault(options, set())
    if library.specs and library.domain not in domains:
        options.register_custom_ops_library(memory_library.load(library.build())._name)
        domains.add(library.domain)
