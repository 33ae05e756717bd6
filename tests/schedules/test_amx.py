"""The real AMX code: its assembly, and its results on an emulator of the instructions."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import run_python
from tvm_attn.compiler import build
from tvm_attn.compiler.link import link
from tvm_attn.runtime.cpu import supported_tiers
from tvm_attn.schedules.x86.space import SPACES
from tvm_attn.spec import KernelSpec

needs_emulator = pytest.mark.skipif(
    "avx512" not in supported_tiers() or "amx" in supported_tiers(),
    reason="the emulator is for a CPU with AVX-512 and no AMX",
)
AS_IF_AMX = """
import ctypes, ml_dtypes
from tvm_attn.runtime import cpu
cpu._cpuinfo()["flags"] += " avx512_vnni avx512_bf16 amx_tile amx_bf16 amx_int8"
import tvm_attn
from tests.support import check, operands
"""


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    path = tmp_path_factory.mktemp("amx") / "emulator.so"
    link(Path(__file__).with_name("amx_emulator.c"), path, "-ldl")
    return path


@pytest.mark.parametrize(
    ("op", "name", "instruction", "products"),
    [
        ("attention", "bfloat16", "tdpbf16ps", 2),
        ("attention_backward", "bfloat16", "tdpbf16ps", 5),
        ("quantized_attention", "uint8", "tdpbsud", 2),
    ],
)
def test_each_product_runs_on_four_tiles_and_starts_before_an_epilogue(
    op, name, instruction, products
):
    spec = KernelSpec(op, name, 128, 128, "amx")
    decisions = replace(SPACES[spec.family].default(spec), key_rows=32, value_rows=32)
    assembly = build.build_module(spec, decisions).inspect_source("asm")
    # Each product stands twice: its first pass, and the one that the loop starts ahead.
    assert assembly.count(f"\t{instruction}\t") >= 2 * 4 * products
    assert assembly.count("\ttileloadd\t") == assembly.count(f"\t{instruction}\t")
    assert "ldtilecfg" in assembly and "tilerelease" in assembly
    assert not re.search("vdpbf16ps|vpdpbusd", assembly)
    blocks = re.split(r"^\.LBB\w+:|^\tj\w+\t", assembly, flags=re.M)
    assert not [x for x in blocks if instruction in x and re.search(r"\tcall", x)]


@needs_emulator
@pytest.mark.parametrize(
    "code",
    [
        "check(*operands('bfloat16', D=40, Dv=72, L=150), causal=True)",
        "from tests.ops.test_backward import *; check(*operands('bfloat16', D=40, S=170))",
        "from tests.ops.test_decode import *; check(*ragged('bfloat16', L=3, H=7, Hkv=1))",
        "from tests.ops.test_quantized import check, problem; check(*problem(9, D=80))",
    ],
    ids=["forward", "backward", "decode", "quantized"],
)
def test_the_real_code_is_right(emulator, code):
    counters = "ctypes.c_long.in_dll(ctypes.CDLL(None), x).value for x in names"
    report = f"names = 'products', 'configured_threads'; print(*({counters}))"
    output, _ = run_python(f"{AS_IF_AMX}{code}\n{report}", LD_PRELOAD=emulator)
    products, configured_threads = map(int, output.split())
    assert products > 0 and configured_threads == 0


@needs_emulator
def test_a_refusal_steps_down_a_tier(emulator):
    settings = {"LD_PRELOAD": emulator, "AMX_REFUSED": 1}
    code = AS_IF_AMX + "print(cpu.current_target().tier)"
    assert run_python(code, **settings)[0].strip() == "avx512_bf16"
    _, errors = run_python(code, succeeds=False, TVM_ATTN_TARGET="amx", **settings)
    assert "'amx' needs a permission that the operating system refused" in errors


@needs_emulator
def test_a_lower_tier_asks_for_no_permission(emulator):
    code = AS_IF_AMX + "check(*operands()); print(cpu._may_use_tiles.cache_info().misses)"
    assert run_python(code, LD_PRELOAD=emulator, TVM_ATTN_TARGET="avx512")[0].strip() == "0"


@needs_emulator
def test_the_peak_counts_its_products(emulator):
    code = AS_IF_AMX + "from tvm_attn.bench.limits import TIERS, _load; cpu.supported_tiers()\n"
    code += "operations = _load(TIERS['amx'], True).multiply_add_integers()\n"
    code += "print(operations / ctypes.c_long.in_dll(ctypes.CDLL(None), 'products').value)"
    assert float(run_python(code, LD_PRELOAD=emulator)[0]) == 2 * 16 * 16 * 64


@needs_emulator
def test_a_kernel_asks_for_permission_itself(emulator):
    code = AS_IF_AMX + "cpu._may_use_tiles = lambda: True\n"
    code += "check(*operands('bfloat16', D=40, Dv=72))"
    run_python(code, LD_PRELOAD=emulator)
    _, errors = run_python(code, succeeds=False, LD_PRELOAD=emulator, AMX_REFUSED=1)
    assert "an attention kernel failed" in errors
