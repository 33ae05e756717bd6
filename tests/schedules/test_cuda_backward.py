"""The backward pass on tensor cores: its inner loops, and that its tiles fit."""

import itertools
import re
import subprocess

import pytest

from tests.schedules.test_cuda import SM80, SM90, disassembler, generate, spec_of  # noqa: F401
from tests.schedules.test_cuda_scores import count, loops_with_products
from tvm_attn.compiler import build_cuda
from tvm_attn.schedules.cuda.space.backward import backward_walks
from tvm_attn.schedules.cuda.space.tiled import TileDecisions
from tvm_attn.spec import CUDA_TARGETS, KernelSpec


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("target", "walks"),
    [
        (SM90, {"dq": (24, 1100), "dk_dv": (24, 900)}),
        (SM80, {"dq": (96, 620), "dk_dv": (128, 840)}),
    ],
)
def test_the_inner_loops(target, walks, disassembler, tmp_path):  # noqa: F811
    """The most instructions include those that only a tile on the band's edge runs."""
    spec = spec_of("attention_backward", "float16", 128, target)
    build_cuda.export(spec, generate(spec), tmp_path / "kernel.so")
    sass = subprocess.check_output([disassembler, "-sass", tmp_path / "kernel.fatbin"], text=True)
    for name, (products, most) in walks.items():
        (walk,) = (x for x in sass.split("Function : ") if x.startswith(f"tvm_attn_{name}_"))
        code = re.findall(r"/\*[0-9a-f]{4,5}\*/\s+(.*?);", walk)
        loop = min(loops_with_products(code), key=len)
        assert count("MMA", loop) == products and len(loop) <= most
        assert not count("MUFU.RCP", loop), "a division"
        # Any other tile takes one multiply-add and one exponential for a probability.
        runs = re.split("BRA|FMUL|FADD", " ".join(loop))
        assert max(x.count("EX2") for x in runs) == count("EX2", loop) // 2


def test_every_point_has_walks_with_any_option():
    sizes = (8, 72, 136, 256)
    for target, widths in itertools.product(CUDA_TARGETS, itertools.product(sizes, repeat=2)):
        plain = KernelSpec("attention_backward", "float16", *widths, target)
        capped = KernelSpec("attention_backward", "float16", *widths, target, softcap=True)
        points = itertools.product(*TileDecisions.candidates(SM80).values())
        for point in itertools.starmap(TileDecisions, points):
            assert backward_walks(capped, point) or not point.fits(plain), (plain, point)
