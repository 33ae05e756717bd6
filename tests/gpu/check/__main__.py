"""Tests, measures and tunes the CUDA kernels on a machine that has neither TVM nor a network."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu.check import ROOT, STEPS

_PLANTED_SECONDS = 5


def run(folder, steps, options):
    """Returns each step's problems."""
    deadline = time.monotonic() + 60 * options.minutes
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, folder / "packages")))
    sys.path.append(str(folder / "packages"))
    from tests.gpu.check.kit import Kit
    from tests.gpu.check.steps import Steps
    from tvm_attn.runtime import driver

    kit, results = Kit(folder), options.output.absolute()
    kit.read()
    try:
        summary = {"gpu": driver.gpu(0).name}
    except (RuntimeError, ValueError) as error:
        raise SystemExit(f"{error}; try scripts/gpu-check rehearse") from None
    results.mkdir(parents=True, exist_ok=True)

    def note(step, work):
        start = time.monotonic()
        problems = work()
        summary[step] = {"seconds": round(time.monotonic() - start), "problems": problems}
        (results / "summary.json").write_text(json.dumps(summary, indent=1))
        print(f"{step}: {len(problems)} problems, {summary[step]['seconds']} s", flush=True)
        print(*(f"  {x[:200]}\n" for x in problems[:30]), sep="", end="", flush=True)
        return problems

    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as work:
        found = {"build": note("build", lambda: kit.build(steps, Path(work)))}
        runner = Steps(kit, Path(work), results, deadline, options.test_seconds)
        for step in steps:
            found[step] = note(step, getattr(runner, step))
            if step == "tests" and options.is_rehearsal:
                found["planted"] = note("planted", lambda: _plant_faults(runner))
    return found


def _plant_faults(runner):
    from tests.gpu.check import planted

    runner.test_seconds, usual = _PLANTED_SECONDS, runner.test_seconds
    found = runner.run_file("planted", (), Path(planted.__file__), "test_")
    runner.test_seconds = usual
    found = {name.rpartition(":")[2]: outcome for name, outcome in found.items()}
    return [] if found == planted.EXPECTED else [f"the planted faults gave {found}"]


def prepare(folder, steps, options):
    from tests.gpu.check import kit, prepare

    prepare.prepare(kit.Kit(folder), steps, options)


def rehearse(steps, options):
    from tests.gpu import emulator
    from tvm_attn.cli.main import main

    os.environ["TVM_ATTN_CACHE"] = str(ROOT / ".tests_cache")
    emulator.start()
    options.python_version = "{}.{}".format(*sys.version_info)
    options.points, options.head_dim, options.minutes = 2, [128], 60
    options.shapes = [(1, 2, 1, 1, 40), (1, 2, 1, 40, 40)]
    steps = [step for step in steps if step not in ("sanitize", "profile")]  # NVIDIA's own tools
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as scratch:
        prepare(Path(scratch, "kit"), steps, options)
        if any(run(Path(scratch, "kit"), steps, options).values()):
            sys.exit(f"The rehearsal failed; see {options.output}")
        for folder in options.output.glob("candidates/*"):
            if main(["tune", "--import", str(folder), "--log-dir", scratch]):
                sys.exit(f"The rehearsal failed to import {folder}")
    print("The rehearsal passed. Its times mean nothing.")


def parse():
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description=__doc__, formatter_class=formatter
    )
    about = f"prepare or rehearse first if wanted, and then any of {', '.join(STEPS)}"
    parser.add_argument("steps", nargs="*", metavar="STEP", default=[*STEPS], help=about)
    parser.add_argument("--kit", type=Path, default=ROOT / ".gpu-check", help="the folder to carry")
    running = parser.add_argument_group("on the GPU")
    running.add_argument(
        "-o", "--output", type=Path, default=ROOT / "gpu-results", help="for the results"
    )
    running.add_argument("--minutes", type=float, default=9, help="for all steps")
    running.add_argument("--test-seconds", type=int, default=60, help="for each test")
    kit = parser.add_argument_group("for prepare")
    targets = "cuda-sm80", "cuda-sm90"
    kit.add_argument("--target", default="cuda-sm90", choices=targets, help="of the GPU")
    kit.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    kit.add_argument("-k", default="test_", help="only the tests that match, as in pytest")
    kit.add_argument("--dtype", nargs="+", default=["float16"], help="to tune")
    kit.add_argument("--head-dim", nargs="+", type=int, default=[64, 128, 256], help="to tune")
    kit.add_argument("--points", type=int, default=100, help="the most for a kernel")
    tiers = ["avx2", "avx512", "avx512_bf16", "amx"]
    kit.add_argument("--tier", nargs="+", default=tiers, help="that the GPU's host may have")
    parser.set_defaults(shapes=[])
    options = parser.parse_intermixed_args()
    options.mode = options.steps.pop(0) if {*options.steps[:1]} & {"prepare", "rehearse"} else None
    if unknown := {*options.steps} - {*STEPS}:
        parser.error(f"got {', '.join(unknown)}, expected {about}")
    options.is_rehearsal = options.mode == "rehearse"
    return options


def main():
    options = parse()
    steps = [step for step in STEPS if step in options.steps or not options.steps]
    if options.mode == "prepare":
        prepare(options.kit.absolute(), steps, options)
    elif options.is_rehearsal:
        rehearse(steps, options)
    elif any(run(options.kit.absolute(), steps, options).values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
