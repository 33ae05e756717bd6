"""The steps on the machine with the GPU. Each writes its results as they come."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.gpu.check import ROOT, outcomes
from tvm_attn.runtime import cpu, driver
from tvm_attn.spec import CUDA_TARGETS
from tvm_attn.tuning.measure import CANDIDATES, TIMES

SANITIZED = [f"tests/gpu/test_{x}.py" for x in ("tensor_cores", "forward_walks", "masks", "int8")]
CPU_TESTS = "tests/ops/test_attention.py", "tests/ops/test_decode.py"
_SANITIZERS = "memcheck", "racecheck", "synccheck"
_PROGRAMS = "tests.gpu.check.programs"


class Steps:
    """Each step returns its problems. None of them runs past the `deadline`."""

    def __init__(self, kit, work, results, deadline, test_seconds):
        self.work = work
        self.results = results
        self.deadline = deadline
        self.test_seconds = test_seconds
        self.index = kit.read()
        self.target = driver.gpu(0).target.tier
        # With no nvcc, a kernel that the bundles lack is an error.
        self.environment = os.environ | {
            "TVM_ATTN_KERNELS": os.pathsep.join(map(str, kit.bundles(work))),
            "NVCC": "none",
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Many short processes import the same modules.
        }

    def tests(self):
        """The GPU's own target goes first, so that it is done if the time runs out."""
        (other,) = {*CUDA_TARGETS} - {self.target}
        parts = {"own": (False, f"not {other}-"), "other": (True, f"{other}-")}
        jobs = {}
        for part, (is_other, chosen) in parts.items():
            for test in self.index["tests"]:
                if (f"{other}-" in test) == is_other:
                    file = ROOT / test.partition("::")[0]
                    jobs[f"tests-{file.stem}-{part}", (), file, self._selected(chosen)] = None
        return self._run_all([*jobs])

    def sanitize(self):
        if not shutil.which("compute-sanitizer"):
            return ["there is no compute-sanitizer"]
        command = "compute-sanitizer", "--error-exitcode", "9", "--print-limit", "20", "--tool"
        return self._run_all(
            [
                (f"{tool}-{file.stem}", (*command, tool), file, "test_")
                for tool in _SANITIZERS
                for file in map(ROOT.joinpath, SANITIZED)
            ]
        )

    def bench(self):
        run = partial(self.python, "-m", _PROGRAMS, "bench_on_gpu")
        codes = {
            group: run(group, log="bench.log", output=f"bench-{group}.json")
            for group in ("prefill", "decode", "backward")
        }
        return _failures(codes)

    def tune(self):
        codes = {}
        for folder in sorted(self.work.glob("candidates/*")):
            kept = self.results / "candidates" / folder.name
            kept.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / CANDIDATES, kept)
            measure = "-m", "tvm_attn.measure", folder, "--rounds", 5, "-o", kept / TIMES
            codes[folder.name] = self.python(*measure, log="tune.log")
        return _failures(codes)

    def profile(self):
        if not shutil.which("ncu"):
            return ["there is no ncu"]
        # The clocks stay as the machine's owner has set them.
        ncu = "ncu", "--clock-control", "none", "--set", "full", "-k", "regex:tvm_attn"
        code = self.python("-m", _PROGRAMS, "main_kernels", before=ncu, log="profile.log")
        return _failures({"ncu": code})

    def cpu(self):
        """A GPU's host often has a tier, and more cores, than any other machine at hand."""
        chosen = self._selected(f"{cpu.supported_tiers()[-1]}-bfloat16")
        jobs = [(f"cpu-{(ROOT / x).stem}", (), ROOT / x, chosen) for x in CPU_TESTS]
        problems = self._run_all(jobs, marks="not gpu")
        code = self.python("-m", _PROGRAMS, "bench_on_cpu", log="cpu.log", output="bench-cpu.json")
        return problems + _failures({"bench": code})

    def run_file(self, name, before, file, chosen, marks="gpu and not hub"):
        python = partial(self.python, before=before, log=f"{name}.log")
        arguments = [str(file.relative_to(ROOT)), "-m", marks, "-k", chosen]
        log = self.results / f"{name}.jsonl"
        return outcomes.run_tests(python, arguments, log, self.test_seconds * (5 if before else 1))

    def _selected(self, chosen):
        return f"({self.index['selection']}) and ({chosen})"

    def _run_all(self, jobs, **options):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            found = [*pool.map(lambda job: self.run_file(*job, **options), jobs)]
        print(json.dumps(Counter(x for one in found for x in one.values())))
        return [
            f"{job[0]}: {test}: {outcome}"
            for job, one in zip(jobs, found, strict=True)
            for test, outcome in one.items()
            if outcome not in ("passed", "skipped")
        ]

    def python(self, *arguments, log, output=None, before=(), environment=None):
        """Runs the interpreter, and returns its exit status."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            return "no time was left"
        with (
            (self.results / log).open("a") as errors,
            (self.results / (output or log)).open("w" if output else "a") as printed,
        ):
            process = subprocess.Popen(
                [*before, sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self.environment | (environment or {}),
                stdout=printed,
                stderr=errors,
                process_group=0,
            )
            try:
                return process.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return "the time ran out"


def _failures(codes):
    return [f"{name}: exit: {code}" for name, code in codes.items() if code]
