"""The real AMX code: its assembly, and its results on an emulator of the instructions."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import run_python
from tvm_attn.compiler import build
from tvm_attn.compiler.link import link
from tvm_attn.runtime.cpu import present_tiers, runs
from tvm_attn.schedules.x86.space import SPACES
from tvm_attn.spec import KernelSpec

pytestmark = pytest.mark.xdist_group("amx")
needs_emulator = pytest.mark.skipif(
    "avx2" not in present_tiers() or "amx" in present_tiers(),
    reason="the emulator is for a CPU with AVX2 and no AMX",
)
AS_IF_AMX = """
import ml_dtypes, tvm_attn
from tests.schedules.as_if_amx import count, cpu, tiers
from tests.support import check, operands
"""


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    path = tmp_path_factory.mktemp("amx") / "emulator.so"
    link(Path(__file__).with_name("amx_emulator.c"), path, "-ldl")
    return path


@pytest.mark.sampled(1)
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
    # Four loads feed four products. A narrow strip, which only a forward walk has, takes 3 for 2.
    loads, multiplies = (4, 4) if op == "attention_backward" else (4 + 3, 4 + 2)
    found = assembly.count("\ttileloadd\t"), assembly.count(f"\t{instruction}\t")
    assert found[0] * multiplies == found[1] * loads
    assert all(x in assembly for x in ("sttilecfg", "ldtilecfg", "tilerelease"))
    assert not re.search("vdpbf16ps|vpdpbusd", assembly)
    blocks = re.split(r"^\.LBB\w+:|^\tj\w+\t", assembly, flags=re.M)
    assert not [x for x in blocks if instruction in x and re.search(r"\tcall", x)]


@needs_emulator
@pytest.mark.sampled(0)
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
    report = "print(count('products'), count('configured_threads'))"
    output, _ = run_python(f"{AS_IF_AMX}{code}\n{report}", LD_PRELOAD=emulator)
    products, configured_threads = map(int, output.split())
    assert products > 0 and configured_threads == 0


@needs_emulator
def test_a_strip_multiplies_only_the_tiles_that_have_real_rows(emulator):
    code = """
q, k, v = operands("bfloat16", B=1, H=1, Hkv=1, L=49)
whole = check(q, k, v)[0]
for rows in (5, 16, 17, 32, 48):
    before = count("products")
    assert check(q[:, :, :rows], k, v)[0].tobytes() == whole[:, :, :rows].tobytes()
    print(count("products") - before)
"""
    products = [*map(int, run_python(AS_IF_AMX + code, LD_PRELOAD=emulator)[0].split())]
    assert products[0] > 0 and products == [n * products[0] for n in (1, 1, 2, 2, 3)]


@pytest.mark.skipif("avx2" not in present_tiers(), reason="it needs AMX or its emulator")
def test_the_caller_gets_its_tile_layout_back(emulator):
    """The other library has two tiles, of 3 rows of 8 bytes and of 5 rows of 64."""
    code = f"""
import ctypes, ml_dtypes, tvm_attn
from tests.support import check, operands
other = ctypes.CDLL({str(emulator)!r})
tvm_attn.set_num_threads(1)
found = ctypes.create_string_buffer(64)
for layout in (bytes(64), bytes([1, *[0] * 15, 8, 0, 64, *[0] * 29, 3, 5, *[0] * 14])):
    other.load_layout(layout)
    check(*operands("bfloat16"))
    other.store_layout(found)
    assert found.raw == layout
"""
    if runs("amx"):
        run_python(code)
    else:
        run_python(f"{AS_IF_AMX}{code}assert count('products')", LD_PRELOAD=emulator)


def use_host(emulator, folder, host, is_refused):
    code = f"""
from tests.schedules import amx_hosts
check(*operands("float32"))
run = amx_hosts.{host}({str(folder)!r})
assert not count("requests")
run()
assert count("requests")
assert (count("products") == 0) == {is_refused}
assert "avx512_bf16" in tiers or not {is_refused}
"""
    run_python(AS_IF_AMX + code, LD_PRELOAD=emulator, AMX_REFUSED=1 if is_refused else None)


@needs_emulator
@pytest.mark.parametrize("is_refused", [False, True], ids=["granted", "refused"])
def test_only_a_call_of_an_amx_kernel_asks_and_a_refusal_steps_down(emulator, tmp_path, is_refused):
    use_host(emulator, tmp_path, "python", is_refused)


@needs_emulator
@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_refused", [False, True], ids=["granted", "refused"])
@pytest.mark.parametrize(
    "host", ["bundle", "c_module", "relax_vm", "paged_cache", "compiled_model", "onnx_runtime"]
)
def test_so_it_is_with_all_that_is_built_ahead(emulator, tmp_path, host, is_refused):
    use_host(emulator, tmp_path, host, is_refused)


@needs_emulator
def test_a_refusal_shows_in_reports_and_stops_a_search_for_amx(emulator):
    code = AS_IF_AMX + "print(cpu.permitted_tier()); cpu.require_tier('amx', '--target')"
    settings = {"LD_PRELOAD": emulator, "AMX_REFUSED": 1, "TVM_ATTN_TARGET": "amx"}
    output, errors = run_python(code, succeeds=False, **settings)
    assert output.strip() == "avx512_bf16"
    assert "--target: 'amx' needs a permission that the operating system refused" in errors


@needs_emulator
def test_a_lower_tier_asks_for_no_permission(emulator):
    code = AS_IF_AMX + "check(*operands('bfloat16')); print(count('requests'))"
    assert run_python(code, LD_PRELOAD=emulator, TVM_ATTN_TARGET="avx512_bf16")[0].strip() == "0"


@needs_emulator
@pytest.mark.sampled(0)
def test_the_peak_counts_its_products(emulator):
    code = AS_IF_AMX + "from tvm_attn.bench.limits import TIERS, _load; cpu.permitted_tier()\n"
    code += "print(_load(TIERS['amx'], True).multiply_add_integers() / count('products'))"
    assert float(run_python(code, LD_PRELOAD=emulator)[0]) == 2 * 16 * 16 * 64


@needs_emulator
@pytest.mark.sampled(0)
def test_a_kernel_asks_for_permission_itself(emulator):
    code = AS_IF_AMX + "cpu._may_use_tiles = lambda: True; check(*operands('bfloat16'))"
    run_python(code, LD_PRELOAD=emulator)
    _, errors = run_python(code, succeeds=False, LD_PRELOAD=emulator, AMX_REFUSED=1)
    assert "an attention kernel failed" in errors
