"""Fills the kit. This needs TVM, and runs the tests once to learn which kernels they call."""

import itertools
import json
import operator
import os
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, replace
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from tests.gpu.check import ROOT
from tests.gpu.check.kit import INDEX, Source, store
from tests.gpu.check.steps import CPU_TESTS, SANITIZED
from tvm_attn import __version__
from tvm_attn.compiler import build_cuda, bundling, catalog, records
from tvm_attn.runtime import recording
from tvm_attn.schedules.spaces import space_of
from tvm_attn.spec import KernelSpec

_PACKAGES = "pytest", "hypothesis", "rich", "platformdirs", "filelock", "apache-tvm-ffi"
_MAIN_OPS = "attention", "attention_backward", "decode"
_SIZES = 64, 128, 256
_PYTEST = "-m", "pytest", "-q", "--full-grid"
_ON_GPU = "-m", "gpu and not hub"
_GPU_TESTS = "tests/gpu", "tests/ops", "tests/tracing"


def prepare(kit, steps, options):
    for folder in (kit.sources, kit.cpu_kernels):
        shutil.rmtree(folder, ignore_errors=True)
    kit.sources.mkdir(parents=True)
    needs = {step: _kernels_of(step, kit, options) for step in steps if step != "tune"}
    specs = dict.fromkeys(itertools.chain(*needs.values()))
    jobs = [
        (spec, None, [step for step, own in needs.items() if spec in own])
        for spec in specs
        if spec.is_cuda
    ]
    if "tune" in steps:
        tuned = (
            KernelSpec(op, dtype, size, size, options.target)
            for dtype, size, op in itertools.product(options.dtype, options.head_dim, _MAIN_OPS)
        )
        jobs += [(x, point, ["tune"]) for x in tuned for point in _points(x, options.points)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        sources = [x.result() for x in [pool.submit(_generate, kit.sources, *x) for x in jobs]]
    if on_cpu := [spec for spec in specs if not spec.is_cuda]:
        bundling.write(kit.cpu_kernels, on_cpu, __version__, os.cpu_count(), print)
    if not kit.packages.exists():
        _download(kit.packages, options.python_version)
    index = {"sources": [*map(vars, sources)], "shapes": options.shapes, "selection": options.k}
    index["tests"] = _collected(options.k) if "tests" in steps else []
    (kit.folder / INDEX).write_text(json.dumps(index))
    size = sum(path.stat().st_size for path in kit.folder.rglob("*") if path.is_file())
    print(f"{kit.folder} holds {len(sources)} CUDA kernels in {size / 2**20:.1f} MiB")


def _kernels_of(step, kit, options):
    target = options.target
    main = [KernelSpec(op, "float16", size, size, target) for op in _MAIN_OPS for size in _SIZES]
    if step == "cpu":
        tests = [*CPU_TESTS, "-k", f"generic-bfloat16 and ({options.k})"]
        used = _recorded(kit.folder / "cpu.jsonl", *_PYTEST, *tests)
        timed = "-m", "tests.gpu.check.programs", "bench_on_cpu"
        used += _recorded(kit.folder / "cpu-bench.jsonl", *timed)
        return [x for tier in options.tier for x in catalog.for_target(used, tier)]
    if step == "bench":
        more = [replace(main[1], mask="bool"), replace(main[7], op="paged_attention")]
        more += [catalog.plain_spec("decode", "int8", 128, target)]
        more += [catalog.plain_spec(op, "float16", 128, target) for op in ("write_cache", "rotary")]
        return catalog.for_target(main + more, target)
    if step == "profile":
        return catalog.for_target(main[1::3], target)
    tests = {"tests": [*_GPU_TESTS, "-k", options.k], "sanitize": SANITIZED}[step]
    used = _recorded(kit.folder / f"{step}.jsonl", *_PYTEST, *_ON_GPU, "-n", "auto", *tests)
    # The tests that need real hardware record nothing here.
    dropping = [KernelSpec(op, "float16", 32, 32, target, dropout=True) for op in _MAIN_OPS[:2]]
    used = [replace(x, target=min(x.target, target) if x.is_cuda else "generic") for x in used]
    return used + catalog.for_target(main[1::3] + dropping, target)


def _recorded(log, *arguments):
    """Returns the kernels that a program calls. The list is kept, as it seldom changes."""
    if not log.exists():
        fresh = log.with_suffix(".new")
        fresh.unlink(missing_ok=True)
        environment = os.environ | {"TVM_ATTN_RECORD": str(fresh)}
        subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, check=True)
        fresh.rename(log)
    return [*recording.read(log)]


def _collected(selection):
    command = [sys.executable, *_PYTEST, *_ON_GPU, "--collect-only", *_GPU_TESTS, "-k", selection]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    return [line for line in printed.splitlines() if "::" in line]


def _points(spec, most):
    """Returns the decisions in use, and then the other points of the search space.

    If there are too many, those that differ least from the ones in use come first.
    """
    space, in_use = space_of(spec.family, spec.target), records.decisions_for(spec)
    every = itertools.starmap(space, itertools.product(*space.candidates(spec.target).values()))
    others = [x for x in every if x.fits(spec) and x != in_use]
    random.Random(0).shuffle(others)
    others.sort(key=lambda x: sum(map(operator.ne, astuple(x), astuple(in_use))))
    return [in_use, *others][:most]


def _generate(folder, spec, point, steps):
    decisions = [point] if point else [*map(records.decisions_for, spec.tuned_as())]
    generated = build_cuda.build_module(spec, *decisions)
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as scratch:
        build_cuda.write_parts(generated, Path(scratch, "kernel"))
        library = store(Path(scratch, "kernel"), folder)
    return Source(spec.as_json(), vars(decisions[0]), generated.names, library, steps)


def _download(folder, python_version):
    wheels = ["--python-version", python_version, "--only-binary", ":all:", "--no-compile"]
    pinned = (f"{name}=={version(name)}" for name in _PACKAGES)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    subprocess.run([*install, *wheels, *pinned], check=True)
