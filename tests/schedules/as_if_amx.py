"""Importing this makes a process under `amx_emulator.c` take its CPU for one with AMX.

An AMX kernel keeps its tile instructions, and gets this CPU's vector instructions around them. Any
other kernel is replaced by this CPU's own.
"""

import ctypes
import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from tvm_attn.compiler import cache, records
from tvm_attn.runtime import cpu
from tvm_attn.tiers import TIERS, needed_flags

_HOST = TIERS[cpu.present_tiers()[-1]]
_real_kernel_file = cache.kernel_file
tiers = set()  # of the kernels that were asked for


def count(name):
    """Returns the emulator's `products`, `configured_threads` or `requests`."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name).value


def _kernel_file(spec, *arguments, **options):
    tiers.add(spec.target)
    if spec.uses_tiles:
        return _with_tiles(spec)
    own = replace(spec, target=_HOST.name).on_lowest_tier()
    return _real_kernel_file(own, *arguments, **options)


@contextmanager
def _with_tiles(spec):
    decisions = [records.decisions_for(one) for one in spec.tuned_as()]
    features = (*_HOST.llvm_features, "+amx-bf16", "+amx-int8")
    mixed = replace(TIERS["amx"], llvm_cpu=_HOST.llvm_cpu, llvm_features=features)

    def write(path):
        from tvm_attn.compiler import build

        with patch.dict(TIERS, amx=mixed):
            build.build(spec, path, *decisions)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(cache.built("as_if_amx", (spec, decisions, mixed), write))
        yield path


cache.kernel_file = _kernel_file
cpu._cpuinfo()["flags"] = " ".join(needed_flags("amx"))
os.environ["AMX_CPUINFO"] = f"flags : {cpu._cpuinfo()['flags']}\n"
