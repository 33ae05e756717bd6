"""What softcap, masks and 8 bits cost on a GPU, in machine code and in shared memory."""

import itertools
import re
import subprocess

import numpy as np
import pytest

import tvm_attn
from tests.gpu.machine import moving_arrays
from tests.schedules.test_cuda import SM80, SM90, disassembler, spec_of  # noqa: F401
from tvm_attn.compiler import build_cuda
from tvm_attn.schedules.cuda.space.limits import SHARED_BYTES
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.spec import CUDA_TARGETS


@pytest.fixture
def code_of(disassembler, tmp_path):  # noqa: F811
    """Gives the instructions of a kernel's walk."""

    def code(spec):
        generated = build_cuda.build_module(spec, TileDecisions.default(spec))
        build_cuda.export(spec, generated, tmp_path / "kernel.so")
        sass = subprocess.check_output(
            [disassembler, "-sass", tmp_path / "kernel.fatbin"], text=True
        )
        (walk,) = (x for x in sass.split("Function : ") if re.search(r"[HI]G?MMA", x))
        return re.findall(r"/\*[0-9a-f]{4,5}\*/\s+(.*?);", walk)

    return code


def count(name, code):
    return sum(name in x for x in code)


def loops_with_products(code):
    """The innermost loops that multiply. An instruction takes 16 bytes."""
    jumps = ((re.search(r"BRA.*0x([0-9a-f]+)", x), n) for n, x in enumerate(code))
    spans = [(int(jump[1], 16) // 16, n) for jump, n in jumps if jump]
    # A jump back from the rare code behind the kernel's end is no loop.
    spans = [x for x in spans if not count("EXIT", code[slice(*x)])]
    spans = [x for x in spans if count("MMA", code[slice(*x)]) and count("EX2", code[slice(*x)])]
    shortest = min(stop - start for start, stop in spans)
    return [code[start:stop] for start, stop in spans if stop - start < 1.5 * shortest]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_softcap_adds_few_branches_and_keeps_the_tile(target, code_of):
    plain, capped = (
        code_of(spec_of("attention", "float16", 128, target, softcap=x)) for x in (False, True)
    )
    assert count("BRA", capped) <= 1.25 * count("BRA", plain)
    plain, capped = (loops_with_products(x)[0] for x in (plain, capped))
    assert count("MMA", capped) == count("MMA", plain)
    assert len(capped) - len(plain) <= 13 * count("MUFU.RCP", capped)


@pytest.mark.sampled(0)
@pytest.mark.parametrize(
    ("op", "name", "most"),
    [("quantized_attention", "uint8", 38), ("dynamic_attention", "float16", 31)],
)
def test_the_instructions_for_a_pair_in_8_bits(op, name, most, code_of):
    """They include those that only a tile on the band's edge runs."""
    spec = spec_of(op, name, 128, SM90)
    decisions = TileDecisions.default(spec)
    loops = loops_with_products(code_of(spec))
    assert sum(map(len, loops)) <= most * decisions.row_tiles * decisions.key_tile // 2


def test_every_point_makes_room_for_a_mask():
    ops = ("attention", "float16"), ("dynamic_attention", "float16")
    for target, op, size in itertools.product(CUDA_TARGETS, ops, (32, 64, 128, 192, 256)):
        spec = spec_of(*op, size, target, mask="float32")
        points = itertools.product(*TileDecisions.candidates(target).values())
        for point in filter(lambda x: x.fits(spec), itertools.starmap(TileDecisions, points)):
            own = point.with_options(spec)
            per_key = 2 * size * (2 if op[0] == "attention" else 1)
            taken = own.key_tile * (own.stages * per_key + 4 * own.rows)
            assert own.fits(spec) and taken < SHARED_BYTES[target]


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [1e-3, 1, 50, 1e30])
def test_softcap_keeps_float32s_accuracy(cap):
    """With one key, a row's lse is its logit."""
    x = np.geomspace(2e-4, 40, 500).astype("float16")
    q, k = np.zeros((1, 1, 1000, 32), "float16"), np.zeros((1, 1, 1, 32), "float16")
    q[..., 0], k[..., 0] = np.concatenate([x, -x]), 1
    with moving_arrays(SM80):
        _, lse = tvm_attn.attention(q, k, k, scale=cap, softcap=cap, return_lse=True)
    np.testing.assert_allclose(lse, cap * np.tanh(q[..., 0].astype(float)), rtol=1e-6)
