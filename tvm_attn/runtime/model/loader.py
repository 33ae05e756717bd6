"""Loads and runs a compiled model. It needs neither TVM, ONNX nor a compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tvm_attn.runtime import memory_library
from tvm_attn.runtime.cpu import present_tiers, runs
from tvm_attn.runtime.dlpack import aligned_empty
from tvm_attn.runtime.model import container
from tvm_attn.runtime.model.cache import ModelCache
from tvm_attn.runtime.report import Report
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.runtime.threads import get_num_threads

_KERNEL_WORDS = 3
_SLOT_WORDS = 2
_Words = ctypes.Array[Any]  # rows of int64, which only the driver reads
_ONNX_TYPES = {"float32": "float", "float64": "double"}


class Argument(NamedTuple):
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    type: str
    shape: list[int | str | None]


def load(path: str | os.PathLike[str]) -> Model:
    """Open a file from `compile`. It is native code: trust it as such."""
    return Model(Path(path))


def _driver(code: bytes) -> ctypes.CDLL:
    """Loads a model's driver. Models of one release share it, and so share its threads."""
    driver = memory_library.load(code)
    driver.tvm_attn_model_load.argtypes = c_void_p, c_void_p, c_int64
    driver.tvm_attn_model_free.argtypes = (c_void_p, c_int64) * 2
    driver.tvm_attn_model_run.argtypes = c_void_p, c_void_p, c_int64, *[c_void_p] * 3, c_int64
    driver.tvm_attn_model_load.restype = driver.tvm_attn_model_run.restype = c_char_p
    return driver


class Model:
    """Any number of threads may call `run` at once."""

    def __init__(self, path: Path) -> None:
        self._content, self._manifest = content, manifest = container.read(path)
        if manifest["machine"] != platform.machine() or not runs(manifest["tier"]):
            here = f"{platform.machine()}, {present_tiers()[-1]}"
            problem = f"it is for {manifest['machine']}, {manifest['tier']}, and this CPU is {here}"
            raise ValueError(f"{path}: {problem}; compile it with another --target")
        try:
            self._driver = _driver(content[: manifest["driver"]].tobytes())
        except OSError as error:
            raise ValueError(
                f"{path}: {error}; compile it on a system no newer than this"
            ) from None
        self._kernels = (c_int64 * _KERNEL_WORDS * len(manifest["kernels"]))()
        self._base = content.ctypes.data
        self._idle = list[_Words]()
        weakref.finalize(self, _free, self._driver, self._kernels, self._idle).atexit = False
        for kernel, (offset, size) in zip(self._kernels, manifest["kernels"], strict=True):
            if failure := self._driver.tvm_attn_model_load(kernel, self._base + offset, size):
                raise ValueError(f"{path}: {failure.decode()}")
        offset, count = manifest["registers"]
        self._registers = content[offset:][: count * 8].view(np.int64)
        self._defaults = {x["name"]: _default(x) for x in manifest["inputs"] if x.get("default")}
        # For each output that a cache takes, this is the input that it continues.
        pairs = manifest.get("cache", ())
        self._kept = {place: manifest["inputs"][past]["name"] for past, place in pairs}

    @property
    def report(self) -> Report:
        return Report.from_json(self._manifest["report"])

    def get_inputs(self) -> list[Argument]:
        return [_argument(x) for x in self._manifest["inputs"] if x["name"] not in self._defaults]

    def get_overridable_initializers(self) -> list[Argument]:
        """Return the inputs that have a default, and so need not be fed."""
        return [_argument(x) for x in self._manifest["inputs"] if x["name"] in self._defaults]

    def get_outputs(self) -> list[Argument]:
        return [_argument(x) for x in self._manifest["outputs"]]

    def new_cache(self) -> ModelCache:
        """Return an empty KV cache, which `run` appends to in place."""
        if not self._kept:
            raise ValueError("this model keeps no cache; compile it with --keep-cache")
        return ModelCache(self)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
        *,
        cache: ModelCache | None = None,
    ) -> list[np.ndarray]:
        """Return the named outputs, or all for None, as `onnxruntime.InferenceSession` does.

        A `cache` stands for the past inputs, and takes the present outputs. An error leaves it as
        it was.
        """
        if cache is not None and getattr(cache, "model", None) is not self:
            raise ValueError("cache: expected one from this model's new_cache()")
        kept = {} if cache is None else self._kept
        names = {n: x["name"] for n, x in enumerate(self._manifest["outputs"]) if n not in kept}
        outputs = dict.fromkeys(names.values())
        if isinstance(output_names, str) or not outputs.keys() >= set(output_names or ()):
            raise ValueError(
                f"output_names: got {output_names!r}, expected a list from {[*outputs]}"
            )
        if not isinstance(input_feed, Mapping):
            kind = type(input_feed).__name__
            raise TypeError(f"input_feed: got {kind}, expected a dict of arrays")
        if cache is not None:
            input_feed = self._with_past(input_feed, cache)
        registers = self._registers.copy()
        registers[0] = self._base
        held = self._feed({**self._defaults, **input_feed}, registers)
        try:
            slots = self._idle.pop()
        except IndexError:
            slots = (c_int64 * _SLOT_WORDS * self._manifest["slots"])()
        try:
            results = self._follow_plan(registers, slots, cache)
        finally:
            self._idle.append(slots)
            del held
        if not output_names:
            return [results[place] for place in names]
        named = {name: results[place] for place, name in names.items()}
        # No two results share memory, even if they have one name.
        return [
            named[name].copy() if name in output_names[:n] else named[name]
            for n, name in enumerate(output_names)
        ]

    def _with_past(self, feeds: Mapping[str, ArrayLike], cache: ModelCache) -> dict[str, ArrayLike]:
        """An empty cache takes its other sizes from the feeds, or starts from a past among them."""
        if len(cache):
            if twice := [x for x in feeds if x in cache.tensors]:
                raise ValueError(f"input_feed: got {twice}, which the cache holds already")
            return {**feeds, **cache.tensors}
        inputs = self._manifest["inputs"]
        known = {
            register: size
            for one in inputs
            if one["name"] in feeds
            for register, size in zip(one["sizes"], np.shape(feeds[one["name"]]), strict=False)
        }
        empty = {}
        for one in (x for x in inputs if x["name"] in self._kept.values()):
            pairs = [*zip(one["declared"], one["sizes"], strict=True)][1:]
            shape = [
                size if register is None else known.get(register, -1) for size, register in pairs
            ]
            if -1 not in shape:
                empty[one["name"]] = np.empty((0, *shape), numpy_dtype(one["dtype"]))
        return empty | dict(feeds)

    def _feed(self, feeds: Mapping[str, ArrayLike], registers: np.ndarray) -> list[np.ndarray]:
        """Puts the inputs' sizes and addresses into their registers."""
        names = [x["name"] for x in self._manifest["inputs"]]
        if feeds.keys() != set(names):
            missing = [x for x in names if x not in feeds]
            unknown = [x for x in feeds if x not in names]
            problem = (
                f"{missing} are missing" if missing else f"{unknown} are no inputs of the model"
            )
            raise ValueError(f"input_feed: {problem}")
        held = []
        seen = dict[int, tuple[int, str]]()
        for one in self._manifest["inputs"]:
            name = one["name"]
            dtype = numpy_dtype(one["dtype"])
            declared = one["declared"]
            given = feeds[name]
            array = np.asarray(given, dtype if isinstance(given, list) else None)
            if array.dtype != dtype:
                raise TypeError(f"{name}: got {array.dtype}, expected {dtype}")
            pairs = [*zip(array.shape, declared, one["sizes"], strict=False)]
            if array.ndim != len(declared) or any(r is None and a != b for a, b, r in pairs):
                raise ValueError(f"{name}: got shape {list(array.shape)}, expected {declared}")
            for size, symbol, register in (x for x in pairs if x[2] is not None):
                registers[register], source = seen.setdefault(register, (size, name))
                if registers[register] != size:
                    other = f"{source} has {registers[register]}"
                    raise ValueError(f"{name}: got {size} for {symbol!r}, but {other}")
            if not array.flags.c_contiguous or array.ctypes.data % self._manifest["alignment"]:
                array, source_array = aligned_empty(array.shape, dtype), array
                array[...] = source_array
            registers[one["address"]] = array.ctypes.data
            held.append(array)
        return held

    def _follow_plan(
        self, registers: np.ndarray, slots: _Words, cache: ModelCache | None
    ) -> list[np.ndarray]:
        offset, length = self._manifest["plan"]
        threads = get_num_threads()
        position = c_int64()
        state = registers.ctypes.data, self._kernels, slots, threads

        def run_to(stop: int) -> None:
            failure = self._driver.tvm_attn_model_run(
                self._base + offset, ctypes.byref(position), stop, *state
            )
            if failure is not None:
                label = self._manifest["labels"][str(position.value)]
                label = re.sub(r"<<(\d+)>>", lambda x: str(registers[int(x[1])]), label)
                kind = MemoryError if failure == b"out of memory" else ValueError
                raise kind(": ".join(filter(None, (label, failure.decode()))))

        outputs = self._manifest["outputs"]
        results = {}
        for place, one in sorted(enumerate(outputs), key=lambda x: x[1]["pause"]):
            run_to(one["pause"])
            shape = registers[one["shape"]].tolist()
            dtype = numpy_dtype(one["dtype"])
            if cache is not None and place in self._kept:
                results[place] = cache.room_for(self._kept[place], shape, dtype)
            else:
                results[place] = aligned_empty(shape, dtype)
            registers[one["address"]] = results[place].ctypes.data
        run_to(length)
        if cache is not None:
            for place, name in self._kept.items():
                cache.keep(name, results[place], registers[outputs[place]["shape"][0]])
        return [results[place] for place in range(len(outputs))]


def _default(one: Mapping[str, Any]) -> np.ndarray:
    shape, values = one["default"]
    return np.array(values, numpy_dtype(one["dtype"])).reshape(shape)


def _argument(one: Mapping[str, Any]) -> Argument:
    kind = _ONNX_TYPES.get(one["dtype"], one["dtype"])
    return Argument(one["name"], f"tensor({kind})", list(one["declared"]))


def _free(driver: ctypes.CDLL, kernels: _Words, idle: list[_Words]) -> None:
    driver.tvm_attn_model_free(kernels, len(kernels), None, 0)
    for slots in idle:
        driver.tvm_attn_model_free(None, 0, slots, len(slots))
