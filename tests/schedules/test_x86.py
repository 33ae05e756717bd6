"""The code that each tier gets for its real target, which this machine need not run."""

import dataclasses
import random
import re

import pytest
import tvm

from tvm_attn.compiler import build, records
from tvm_attn.compiler.measure import Bench
from tvm_attn.runtime.cpu import current_target
from tvm_attn.schedules.x86 import space
from tvm_attn.schedules.x86.forward import schedule_forward
from tvm_attn.schedules.x86.lowering import generate
from tvm_attn.spec import KernelSpec


def product_loops(assembly, instruction):
    """The innermost loops that do little but this multiply-add."""
    loops = []
    for label, body in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly, re.S | re.M):
        loop, jump, _ = body.partition(f"\t{label}\n")
        lines = [line.strip() for line in loop.splitlines() if re.match(r"\t\w", line)]
        count = sum(bool(re.match(instruction, line)) for line in lines)
        if jump and count >= 8 and count > 0.45 * len(lines):
            loops.append(lines)
    return loops


@pytest.mark.parametrize(
    ("tier", "name", "instruction"),
    [
        ("avx2", "float32", r"vfmadd\d+ps.*%ymm"),
        ("avx2", "bfloat16", r"vfmadd\d+ps.*%ymm"),
        ("avx512", "float32", r"vfmadd\d+ps.*%zmm"),
        ("avx512", "float16", r"vfmadd\d+ps.*%zmm"),
        ("avx512", "float64", r"vfmadd\d+pd.*%zmm"),
        ("avx512_bf16", "bfloat16", r"vdpbf16ps.*%zmm"),
    ],
)
@pytest.mark.parametrize("size", [64, 80])
def test_both_products_run_in_registers(tier, name, instruction, size):
    spec = KernelSpec("attention", name, size, size, tier)
    assembly = build.build_module(spec, records.decisions_for(spec)).inspect_source("asm")
    loops = product_loops(assembly, instruction)
    assert len(loops) >= 2
    spills = [line for loop in loops for line in loop if re.search(r"\(%rsp\)|call", line)]
    assert not spills
    assert "zmm" not in assembly or tier != "avx2"


def test_generic_needs_no_avx():
    spec = KernelSpec("attention", "float16", 32, 32, "generic")
    assembly = build.build_module(spec, space.default_decisions(spec)).inspect_source("asm")
    assert "mulps" in assembly and not re.search(r"^\tv\w+\t", assembly, re.M)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_generic_builds_for_arm(name):
    spec = KernelSpec("attention", name, 64, 64, "generic", mask="bool")
    arm = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
    module = generate(schedule_forward(spec, space.default_decisions(spec)), spec, arm)
    assert len(product_loops(module.inspect_source("asm"), r"fmla\s+v\d+\.4s")) >= 2


def test_any_point_of_the_search_space_is_right(dtype):
    """`Bench.build` holds each candidate to the definition."""
    tier, modelled = current_target()
    generator = random.Random(f"{tier} {dtype}")
    spec = KernelSpec("attention", dtype.name, 26, 44, tier, modelled=modelled)
    default, bench, points = space.default_decisions(spec), Bench(spec), set()
    assert space.is_valid(tier, default)
    while len(points) < 3:
        drawn = {name: generator.choice(values) for name, values in space.candidates(tier).items()}
        if space.is_valid(tier, point := dataclasses.replace(default, **drawn)):
            points.add(point)
    assert all(bench.build(point).scratch_bytes < 2**21 for point in points)
