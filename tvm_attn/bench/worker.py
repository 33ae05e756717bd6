"""What runs in a contender's own process. It holds the forms of one case at a time."""

from __future__ import annotations

import ctypes
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tvm_attn.bench.contenders import Contender
from tvm_attn.runtime.tensors import describe

_ROUND_SECONDS = 0.15  # a round repeats the call until this has passed

_forms: dict[str, Callable[[], Any]] = {}


class Prepared(NamedTuple):
    samples: dict[str, np.ndarray]  # of each form that ran
    seconds: dict[str, float]  # that this run took
    failures: dict[str, str]


def prepare(contender: Contender, case: Any, threads: int) -> Prepared:
    """Run each form once, which also warms it up."""
    keep()
    _forms.update(contender.forms(case, threads))
    prepared = Prepared({}, {}, {})
    for name, run in _forms.items():
        try:
            start = time.perf_counter()
            result = run()
            prepared.seconds[name] = time.perf_counter() - start
            views = [describe("result", x) for x in (result if type(result) is tuple else [result])]
            prepared.samples[name] = case.sample(*(view.numpy() for view in views))
        except Exception as error:  # each library has its own way to refuse a case
            prepared.failures[name] = f"{type(error).__name__}: {error}"
    if case.group == "models":  # Training leaves gigabytes free, which the next contender needs.
        ctypes.CDLL(None).malloc_trim(0)
    return prepared


def keep(*names: str) -> None:
    """Free the other forms."""
    for name in _forms.keys() - names:
        del _forms[name]
    gc.collect()


def best_time(name: str) -> float:
    run, times = _forms[name], list[float]()
    while sum(times) < _ROUND_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
