"""The steps of scripts/gpu-check. On the GPU, Python needs NumPy, ml_dtypes and PyTorch."""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
STEPS = "tests", "tune", "bench"
_MOST_BYTES, _STEP_SECONDS = 60 * 2**20, 590
_PACKAGES = "pytest", "pytest-xdist", "hypothesis", "rich", "platformdirs", "filelock"
_TESTS = ["-m", "pytest", "-q", "-m", "gpu and not hub", "-p", "no:cacheprovider"]
_TESTS += [
    "--numprocesses",
    "auto",
    "--maxprocesses",
    "8",
    "tests/ops",
    "tests/tracing",
    "tests/gpu",
]


def python(*arguments, environment=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | (environment or {}), **options)


def prepare(kit, target, python_version, is_rehearsal=False):
    from tvm_attn import __version__
    from tvm_attn.compiler import bundling, catalog, nvcc
    from tvm_attn.runtime import recording
    from tvm_attn.spec import KernelSpec

    nvcc.command()
    for part in ("kernels", "candidates", "packages"):
        shutil.rmtree(kit / part, ignore_errors=True)
    with tempfile.NamedTemporaryFile() as log:  # the tests themselves say which kernels they need
        python(*_TESTS, environment={"TVM_ATTN_RECORD": log.name}, check=True)
        used = recording.read(Path(log.name))
    specs = [replace(x, target=min(x.target, target) if x.is_cuda else "generic") for x in used]
    timed = itertools.product(("attention", "attention_backward", "decode"), (64, 128, 256))
    specs += catalog.for_target(
        (KernelSpec(op, "float16", n, n, target) for op, n in timed), target
    )
    bundling.write(kit / "kernels", dict.fromkeys(specs), __version__, os.cpu_count(), print)

    kernels = [
        "--op",
        "attention",
        "decode",
        "attention_backward",
        "--dtype",
        "float16",
        "--head-dim",
        128,
    ]
    sizes = (
        ["--trials", 1, "--shape", "1,2,1,1,40", "1,2,1,40,40"]
        if is_rehearsal
        else ["--trials", 16]
    )
    python(
        "-m",
        "tvm_attn",
        "tune",
        "--target",
        target,
        *kernels,
        *sizes,
        "--export",
        kit / "candidates",
        check=True,
    )
    wheels = ["--python-version", python_version, "--only-binary", ":all:", "--no-compile"]
    pinned = (f"{name}=={version(name)}" for name in _PACKAGES)
    python(
        "-m",
        "pip",
        "install",
        "--quiet",
        "--target",
        kit / "packages",
        *wheels,
        *pinned,
        check=True,
    )
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"{kit} holds {size / 2**20:.1f} MiB")
    if size > _MOST_BYTES and not is_rehearsal:
        raise SystemExit(f"that is more than {_MOST_BYTES >> 20} MiB")


def run(kit, results, steps, is_rehearsal=False):
    if not (kit / "packages").is_dir():
        raise SystemExit(
            f"{kit} is not prepared; run scripts/gpu-check prepare where TVM and nvcc are"
        )
    results.mkdir(parents=True, exist_ok=True)
    # With no compiler, a kernel that the bundle lacks is an error.
    environment = {"TVM_ATTN_KERNELS": str(kit / "kernels"), "NVCC": "none", "CC": "none"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, kit / "packages")))
    bench = (
        ["-c", f"import {__spec__.name} as x; x.bench_on_emulator()"]
        if is_rehearsal
        else ["-m", "tvm_attn"]
    )
    commands = {
        "tests": _TESTS,
        "tune": ["-m", "tvm_attn.measure", kit / "candidates", "-o", results / "times.json"],
        "bench": [*bench, "bench", "--cuda", "--json"],
    }
    info = python(
        "-m",
        "tvm_attn",
        "info",
        "--json",
        environment=environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    if not (gpus := json.loads(info.stdout)["gpus"]):
        raise SystemExit("there is no GPU of sm80 or later here; try scripts/gpu-check rehearse")
    summary = {"gpu": gpus[0]}
    for step in steps:
        start, output = (
            time.monotonic(),
            results / ("bench.json" if step == "bench" else f"{step}.log"),
        )
        with output.open("w") as file:
            try:
                errors = None if step == "bench" else file
                code = python(
                    *commands[step],
                    environment=environment,
                    stdout=file,
                    stderr=errors,
                    timeout=_STEP_SECONDS,
                ).returncode
            except subprocess.TimeoutExpired:
                code = "timed out"
        summary[step] = {"exit": code, "seconds": round(time.monotonic() - start)}
        print(step, summary[step], output, flush=True)
        (results / "summary.json").write_text(json.dumps(summary))
    return all(summary[step]["exit"] == 0 for step in steps)


def bench_on_emulator():
    """The command as it is, on small shapes, and with the CPU's flash back end for a peer."""
    import pytest

    from tests.gpu.machine import pretend_torch_has_gpu
    from tvm_attn.bench import gpu
    from tvm_attn.cli.main import main

    def shrunk(case):
        _, heads, kv_heads, queries, _, width = case.shape
        return replace(case, shape=(1, heads // kv_heads, 1, min(queries, 80), 80, width))

    patch, cases, race = pytest.MonkeyPatch(), gpu.cases, gpu.Race
    pretend_torch_has_gpu(patch)
    patch.setattr(gpu, "cases", lambda *which: [*dict.fromkeys(map(shrunk, cases(*which)))])
    patch.setattr(gpu, "Race", lambda rounds: race(1, "cpu"))
    sys.exit(main())


def rehearse(target):
    from tests.gpu import emulator

    os.environ["TVM_ATTN_CACHE"] = str(ROOT / ".tests_cache")
    emulator.start()
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        kit, results = Path(folder, "kit"), Path(folder, "results")
        prepare(kit, target, "{}.{}".format(*sys.version_info), is_rehearsal=True)
        if not run(kit, results, STEPS, is_rehearsal=True):
            sys.exit("\n".join(path.read_text()[-3000:] for path in results.glob("*.log")))
        shutil.copy(results / "times.json", kit / "candidates")
        python(
            "-m",
            "tvm_attn",
            "tune",
            "--import",
            kit / "candidates",
            "--log-dir",
            results,
            check=True,
        )
    print("The rehearsal passed. Its times mean nothing, and are not kept.")


def main():
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"prepare, rehearse, or any of {', '.join(STEPS)}"
    )
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "gpu-results")
    parser.add_argument("--kit", type=Path, default=ROOT / ".gpu-check")
    parser.add_argument("--target", default="cuda-sm90", choices=("cuda-sm80", "cuda-sm90"))
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    options = parser.parse_args()
    if options.steps == ["prepare"]:
        prepare(options.kit.absolute(), options.target, options.python_version)
    elif options.steps == ["rehearse"]:
        rehearse(options.target)
    elif unknown := set(options.steps) - set(STEPS):
        parser.error(f"got {', '.join(unknown)}, expected prepare or rehearse alone, or steps")
    elif not run(options.kit.absolute(), options.output.absolute(), options.steps or STEPS):
        sys.exit(1)


if __name__ == "__main__":
    main()
