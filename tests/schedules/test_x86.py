"""The code that each tier gets for its real target, which this machine need not run."""

import itertools
import random
import re
from dataclasses import replace

import pytest
import tvm

from tests.tuning.bench import Bench
from tvm_attn.compiler import build, records
from tvm_attn.runtime.cpu import current_target
from tvm_attn.schedules.x86.lowering import generate
from tvm_attn.schedules.x86.routines import routines
from tvm_attn.schedules.x86.space import SPACES
from tvm_attn.spec import KernelSpec
from tvm_attn.tiers import TIERS


def innermost_loops(assembly):
    """The text from a label to the first jump back to it, if no other loop lies between."""
    labels, last_end = {}, 0
    for mark in re.finditer(r"^(\.LBB\w+):|^\t\w.*\s(\.LBB\w+)$", assembly, re.M):
        if mark[1]:
            labels[mark[1]] = mark.end()
        elif mark[2] in labels:
            if labels[mark[2]] > last_end:
                yield assembly[labels[mark[2]] : mark.end()]
            last_end = mark.end()


def product_loops(assembly, instruction, share=0.45):
    """The innermost loops that do little but this multiply-add."""
    loops = []
    for loop in innermost_loops(assembly):
        lines = [line.strip() for line in loop.splitlines() if re.match(r"\t[\w{]", line)]
        count = sum(bool(re.match(instruction, line)) for line in lines)
        if count >= 8 and count > share * len(lines):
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
    for decisions in {records.decisions_for(spec, cpu=maker) for maker in ("AMD", "Intel")}:
        assembly = build.build_module(spec, decisions).inspect_source("asm")
        loops = product_loops(assembly, instruction)
        assert len(loops) >= 2
        spills = [x for loop in loops for x in loop if re.search(r"^v.*\(%rsp\)|call", x)]
        assert not spills
        assert "zmm" not in assembly or tier != "avx2"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "rows", "unroll"), [(80, 12, 1), (40, 12, 2), (96, 10, 2)])
def test_a_tall_register_tile_that_does_not_divide_the_head_keeps_its_sums(size, rows, unroll):
    spec = KernelSpec("attention", "float32", size, size, "avx512")
    decisions = replace(SPACES["forward"].default(spec), value_rows=rows, pv_unroll=unroll)
    assembly = build.build_module(spec, decisions).inspect_source("asm")
    # A loop that spills has a small share of products.
    loops = product_loops(assembly, r"vfmadd231ps.*%zmm", share=0.1)
    assert any(sum("vfmadd" in line for line in loop) == 2 * rows * unroll for loop in loops)
    assert not [line for loop in loops for line in loop if re.search(r"mm\d+, \d*\(%rsp\)", line)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("tier", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
@pytest.mark.parametrize(
    ("name", "widening"),
    [
        ("float32", "vmovups"),
        ("bfloat16", "vpslld"),
        ("float16", "vcvtph2ps"),
    ],
)
def test_decoding_widens_and_sums_in_registers(tier, register, name, widening):
    spec = KernelSpec("decode", name, 128, 128, tier)
    assembly = build.build_module(spec, SPACES["decode"].default(spec)).inspect_source("asm")
    loops = product_loops(assembly, rf"vfmadd\d+ps.*%{register}", share=0.35)
    assert any(line.startswith(widening) for loop in loops for line in loop)
    assert not [line for loop in loops for line in loop if re.search(r"mm\d+, \d*\(%rsp\)", line)]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("tier", "name", "instruction"),
    [
        ("avx2", "int8", r"vpmaddwd.*%ymm"),
        ("avx2_vnni", "int4", r"\{vex\}\s+vpdp(wssd|busd).*%ymm"),
        ("avx512_vnni", "int8", r"vpdpwssd.*%zmm"),
    ],
)
def test_an_integer_cache_takes_integer_products_in_both_loops(tier, name, instruction):
    spec = KernelSpec("decode", name, 128, 128, tier)
    assembly = build.build_module(spec, SPACES["decode"].default(spec)).inspect_source("asm")
    # The tiled walk has two products, and the few-row loop two for each height.
    assert len(product_loops(assembly, instruction, share=0.15)) >= 2 + 2 * 3


@pytest.mark.parametrize(
    ("tier", "instruction"),
    [
        ("avx2", r"vpmaddwd.*%ymm"),
        ("avx512", r"vpmaddwd.*%zmm"),
        ("avx2_vnni", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("avx512_vnni", r"vpdpbusd.*%zmm"),
    ],
)
@pytest.mark.parametrize(
    ("op", "name"), [("quantized_attention", "uint8"), ("dynamic_attention", "bfloat16")]
)
def test_integer_products_run_in_registers(tier, instruction, op, name):
    spec = KernelSpec(op, name, 64, 64, tier)
    assembly = build.build_module(spec, SPACES[spec.family].default(spec)).inspect_source("asm")
    loops = product_loops(assembly, instruction, share=0.3)
    assert len(loops) >= 2
    assert not [line for loop in loops for line in loop if re.search(r"\(%rsp\)|call", line)]
    assert not re.search("vpmaddubsw|vpdpbusds", assembly)  # these saturate


@pytest.mark.parametrize(("tier", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
@pytest.mark.parametrize(("op", "products"), [("attention_backward", 5), ("linear", 1)])
def test_the_products_of_training_run_in_registers(tier, register, op, products):
    spec = KernelSpec(op, "float32", 64, 64, tier)
    assembly = build.build_module(spec, SPACES["backward"].default(spec)).inspect_source("asm")
    loops = product_loops(assembly, rf"vfmadd\d+ps.*%{register}")
    assert len(loops) >= products
    assert not [line for loop in loops for line in loop if re.search(r"mm\d+, \d*\(%rsp\)", line)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("op", "size", "products"),
    [
        ("attention", 40, 2),
        ("attention_backward", 96, 5),
        ("attention_backward", 128, 5),
        ("decode", 256, 2),
    ],
)
def test_intels_defaults_load_less_than_once_in_two_products(op, size, products):
    spec = KernelSpec(op, "float32", size, size, "avx512")
    decisions = records.default_for(spec, "INTEL(R) XEON(R) PLATINUM 8581C")
    assert decisions.fits(spec) and decisions != records.default_for(spec, "AMD EPYC 9B14")
    assembly = build.build_module(spec, decisions).inspect_source("asm")
    product = r"vfmadd\d+ps.*%zmm"
    lean = [
        loop
        for loop in product_loops(assembly, product)
        if 2 * sum("(%" in line for line in loop) < sum(bool(re.match(product, x)) for x in loop)
    ]
    assert len(lean) >= products
    assert not [line for loop in lean for line in loop if re.search(r"mm\d+, \d*\(%rsp\)", line)]


@pytest.mark.parametrize("maker", ["Intel", "AMD"])
@pytest.mark.parametrize("tier", TIERS)
def test_every_default_is_in_its_space(tier, maker):
    ops = "attention", "attention_backward", "decode", "dynamic_attention", "quantized_attention"
    for op, size in itertools.product(ops, (8, 48, 64, 96, 128, 192, 576)):
        spec = KernelSpec(op, "bfloat16", size, size, tier)
        assert records.default_for(spec, maker).fits(spec), spec


def test_all_five_products_of_bfloat16_take_the_dot():
    spec = KernelSpec("attention_backward", "bfloat16", 64, 64, "avx512_bf16")
    assembly = build.build_module(spec, SPACES["backward"].default(spec)).inspect_source("asm")
    loops = product_loops(assembly, r"vdpbf16ps.*%zmm")
    assert len(loops) >= 5
    assert not [line for loop in loops for line in loop if re.search(r"mm\d+, \d*\(%rsp\)", line)]


def test_generic_needs_no_avx():
    spec = KernelSpec("attention", "float16", 32, 32, "generic")
    assembly = build.build_module(
        spec, *map(records.decisions_for, spec.tuned_as())
    ).inspect_source("asm")
    assert "mulps" in assembly and not re.search(r"^\tv\w+\t", assembly, re.M)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_generic_builds_for_arm(name):
    spec = KernelSpec("attention", name, 64, 64, "generic", mask="bool")
    arm = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
    module = generate(routines(spec, *map(records.decisions_for, spec.tuned_as())), spec, arm)
    assert len(product_loops(module.inspect_source("asm"), r"fmla\s+v\d+\.4s")) >= 2


@pytest.mark.sampled(4)
@pytest.mark.parametrize("op", ["attention", "attention_backward", "decode", "rotary"])
def test_any_point_of_the_search_space_is_right(dtype, op):
    sizes = {"decode": (96, 48), "rotary": (0, 0)}.get(op, (26, 44))
    check_some_points(op, dtype, sizes)


@pytest.mark.dtypes("bfloat16")
def test_a_group_of_five_keys_beside_pairs_of_values(dtype):
    tier, modelled = current_target()
    tier = "avx512_bf16" if tier == "amx" else tier
    bench = Bench(KernelSpec("attention", dtype.name, 26, 44, tier, modelled=modelled))
    assert bench.build(SPACES["forward"](64, 60, 2, 5, 5, 2, 1, 0))(bench.checked) > 0


@pytest.mark.dtypes("uint8", "float32", integer=True)
def test_any_point_of_the_integer_spaces_is_right(dtype):
    check_some_points("quantized_attention" if dtype == "uint8" else "dynamic_attention", dtype)


def check_some_points(op, dtype, sizes=(26, 44)):
    """`Bench.build` holds each candidate to the definition."""
    tier, modelled = current_target()
    generator = random.Random(f"{tier} {dtype}")
    spec = KernelSpec(op, dtype.name, *sizes, tier, modelled=modelled)
    space, bench, points = SPACES[spec.family], Bench(spec), set()
    assert space.default(spec).is_valid(tier)
    while len(points) < 3:
        drawn = {name: generator.choice(values) for name, values in space.candidates(tier).items()}
        if (point := space(**drawn)).is_valid(tier):
            points.add(point)
    assert all(bench.build(point)(bench.checked) > 0 for point in points)
