"""The CUDA schedules: their machine code, their search spaces, and that a fault would show."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.gpu.machine import emulated_driver, using_gpu
from tests.tuning.bench import Bench
from tvm_attn import mods
from tvm_attn.compiler import build_cuda, nvcc
from tvm_attn.compiler.link import NoCompiler
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.spaces import space_of
from tvm_attn.spec import CUDA_TARGETS, FLOAT8, KernelSpec
from tvm_attn.tracing.trace import trace
from tvm_attn.tuning.trials import GpuMachine

SM80, SM90 = CUDA_TARGETS
FLEX = {
    "score_mod": trace("score_mod", mods.alibi(4), "float32", False).program,
    "mask_mod": trace("mask_mod", mods.documents([0]), "float32", False).program,
}
MMA, WGMMA = ("HMMA", "LDSM", "LDGSTS"), ("HGMMA", "UTMALDG", "USETMAXREG")


def spec_of(op, dtype, size, target, **options):
    return KernelSpec(op, dtype, size, size, target, **options)


def kernels(target):
    """Each with instructions that it has to have. The first of each list is always compiled."""
    products, tiles = (
        WGMMA if target == SM90 else MMA,
        list(itertools.product(("float16", "bfloat16"), (128, 64, 256, 32))),
    )
    spec = functools.partial(spec_of, target=target)
    options = {"mask": "bool"}, {"mask": "float32", "softcap": True}, {"dropout": True}
    rows = (
        "write_cache",
        "rotary",
        "activation",
        "padding",
        "convert",
        "merge_states",
        "copy",
        "upload",
        "start_step",
    )
    yield [(spec(op, *x), products) for op in ("attention", "varlen_attention") for x in tiles]
    yield [
        (spec(op, *x), products)
        for op in ("attention_backward", "varlen_attention_backward")
        for x in tiles
    ]
    yield [(spec("decode", *x), (*MMA, "SHFL")) for x in tiles]
    yield [
        *((spec("decode", "int8", n), MMA) for n in (128, 64, 256)),
        (spec("decode", FLOAT8, 128), MMA),
        *((spec("decode", "float32", n), ("LDG.E.128", "SHFL")) for n in (128, 64, 256)),
        (spec("paged_attention", "float16", 128), MMA),
        (KernelSpec("paged_attention", "bfloat16", 576, 512, target), MMA),
    ]
    yield [
        (spec(op, x, n), ("IMMA", "LDSM", "LDGSTS"))
        for op, x in (("quantized_attention", "uint8"), ("dynamic_attention", "float16"))
        for n in (128, 64)
    ]
    yield [
        (spec("flex_attention", "float16", 128, **FLEX), products),
        (spec("attention_backward", "float16", 128, **FLEX), products),
    ]
    yield [
        (spec(op, "bfloat16", 128, **x), products)
        for op in ("attention", "attention_backward")
        for x in options
    ]
    yield [
        (spec(op, "float32", n), ("FFMA",))
        for op in ("attention", "attention_backward", "probabilities", "linear")
        for n in (64, 128)
    ]
    yield [(spec(op, "float32", 0), ()) for op in rows] + [
        (spec("sort_blocks", "float32", 0, mask_mod=FLEX["mask_mod"]), ())
    ]


def pytest_generate_tests(metafunc):
    if "expected" in metafunc.fixturenames:
        generator, chosen = random.Random(metafunc.config.getoption("grid_seed")), []
        for kind in (kind for target in CUDA_TARGETS for kind in kernels(target)):
            chosen += (
                kind
                if metafunc.config.getoption("full_grid")
                else [kind[0], generator.choice(kind[1:])]
            )
        metafunc.parametrize(("spec", "expected"), chosen, ids=[spec.name for spec, _ in chosen])


def generate(spec):
    return build_cuda.build_module(
        spec, *(space_of(x.family, x.target).default(x) for x in spec.tuned_as())
    )


@pytest.fixture
def disassembler(monkeypatch):
    if "emulator" in (os.environ.get("NVCC") or ""):
        monkeypatch.delenv("NVCC")
    try:
        nvcc.command()
    except NoCompiler as error:
        pytest.skip(str(error))
    wheels = importlib.util.find_spec("nvidia")
    folders = [
        x
        for root in (wheels.submodule_search_locations if wheels else ())
        for x in Path(root).glob("*/bin")
    ]
    monkeypatch.setenv("PATH", ":".join([os.environ["PATH"], *map(str, folders)]))
    return shutil.which("cuobjdump") or pytest.skip("reading SASS needs cuobjdump and nvdisasm")


@pytest.mark.sampled(18)
def test_the_machine_code(spec, expected, disassembler, tmp_path):
    report = build_cuda.export(spec, generate(spec), tmp_path / "kernel.so")
    spills = re.findall(r"(\d+) bytes spill", report)
    assert spills and set(spills) == {"0"}, report
    assert (
        "Potential Performance Loss" not in report
    )  # a serialised wgmma, or an ignored setmaxnreg
    sass = subprocess.check_output([disassembler, "-sass", tmp_path / "kernel.fatbin"], text=True)
    assert f"code for {CUDA_TARGETS[spec.target]}" in sass
    assert [name for name in expected if name not in sass] == []
    assert not re.search(r"\b(LDL|STL)\b", sass)
    if spec in (spec_of("decode", x, 128, SM90) for x in ("float16", "int8")):
        assert_a_short_split_loop(spec, sass)
    if "HGMMA" in expected:  # or `setmaxnreg` would wait for registers that the block never got
        walks = r"\((\d+), 1\) (tvm_attn_(?:warpgroups|d[qkv])\w+)"
        threads, names = zip(*re.findall(walks, generate(spec).source), strict=True)
        share = {"384": 168, "512": 128}[threads[0]]
        for name in names:
            assert re.search(rf"for {name}\s.*\s.*Used {share} registers", report)
    if "HGMMA" in expected and not spec.score_mod:
        assert_products_run_behind_the_softmax(spec, sass)


def assert_products_run_behind_the_softmax(spec, sass):
    events = re.findall(r"HGMMA|DEPBAR.LE gsb0, 0x\d|MUFU.EX2", sass)
    order = "".join({"A": "m", "2": "e"}.get(x[-1], x[-1]) for x in events)
    # The forward kernel has one more wait, in the branch of a task that is walked again.
    assert re.search("m1e*0e{16,}0" if spec.family == "forward" else "1e", order), order


def assert_a_short_split_loop(spec, sass):
    """It counts the loop of few rows from its wait to its next copies, rare paths included."""
    few = [x for x in sass.split("Function : ") if "HMMA" in x][-1]
    code = re.findall(r"/\*[0-9a-f]{4,5}\*/\s+(.*?);", few)
    first = next(n for n, x in enumerate(code) if "HMMA" in x)
    start = max(n for n, x in enumerate(code[:first]) if "DEPBAR" in x)
    stop = next(n for n, x in enumerate(code) if n > first and "LDGDEPBAR" in x)
    products, most = {"float16": (32, 1100), "int8": (128, 1600)}[spec.dtype]
    assert sum("HMMA" in x for x in code) == products and stop - start <= most


def test_every_default_fits():
    for target, op, dtype in itertools.product(
        CUDA_TARGETS, ("attention", "attention_backward", "decode"), ("float16", "float32")
    ):
        for sizes in itertools.product(
            (1, 8, 64, 72, 128, 136, 192, 256, 512, 576, 1024), repeat=2
        ):
            spec = KernelSpec(op, dtype, *sizes, target)
            assert space_of(spec.family, target).default(spec).fits(spec), spec


@pytest.mark.sampled(2)
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("op", ["attention", "attention_backward", "decode"])
@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_the_fullest_points_fit_the_shared_memory(target, op, size):
    """A build counts the real bytes, and refuses too many."""
    spec = KernelSpec(op, "float16", size, size, target)
    space = space_of(spec.family, target)
    points = [space(*x) for x in itertools.product(*space.candidates(target).values())]
    points = [x for x in points if x.fits(spec)]
    for warps in {x.warps for x in points}:
        own = [x for x in points if x.warps == warps]
        assert build_cuda.build_module(spec, max(own, key=lambda x: x.key_tile * x.stages)).names


def test_a_build_refuses_too_much_shared_memory():
    spec = KernelSpec("attention", "float16", 256, 256, SM80)
    decisions = space_of(spec.family, SM80)(warps=8, row_tiles=1, key_tile=64, stages=4)
    assert not decisions.fits(spec)
    with pytest.raises(ValueError, match=r"\d+ bytes of shared memory, expected at most 101376"):
        build_cuda.build_module(spec, decisions)


def small_bench(spec):
    return Bench(spec, GpuMachine(spec.target), [Shape(1, 1, 1, 1, 1)])


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "spec",
    [
        KernelSpec("attention", "float16", 40, 72, SM80),
        KernelSpec("attention", "bfloat16", 72, 40, SM90),
        KernelSpec("attention", "float32", 26, 44, SM80),
        KernelSpec("attention_backward", "bfloat16", 40, 24, SM80),
        KernelSpec("attention_backward", "float16", 72, 40, SM90),
        KernelSpec("attention_backward", "float32", 26, 12, SM80),
        KernelSpec("decode", "float16", 96, 48, SM90),
        KernelSpec("decode", "int8", 96, 44, SM90),
        KernelSpec("quantized_attention", "uint8", 26, 44, SM80),
        KernelSpec("dynamic_attention", "float32", 26, 44, SM80),
        KernelSpec("rotary", "float32", 0, 0, SM80),
    ],
    ids=lambda spec: spec.name,
)
def test_any_point_of_the_search_space_is_right(spec, request):
    space = space_of(spec.family, spec.target)
    points = [space(*x) for x in itertools.product(*space.candidates(spec.target).values())]
    points = [x for x in points if x.fits(spec)]
    generator = random.Random(f"{request.config.getoption('grid_seed')} {spec.name}")
    with using_gpu(spec.target):
        bench = small_bench(spec)
        for point in generator.sample(points, 6 if request.config.getoption("full_grid") else 2):
            bench.build(point)  # which holds it to the definition


# In the Hopper forward kernel, the ring of tasks lies at `address`, and that of q at `address_2`.
# A barrier for "free" has a sum in its address. Without its waits, the first ring would never end.
ARRIVAL = r"\w+_mbarrier_arrive_nocount_\w+\(\(address \+ \(\(uint\)\(%sstage.*;"
WAIT = r"while \(1\) \{[^}]*\}\s+\w+_try_wait_\w+\(\S+ \(address_2 \+ \(\(uint\)\(%sstage.*\s+\}"
RING_FAULTS = {
    "task is there": ARRIVAL % "",
    "task is done": ARRIVAL % r"\(",
    "q is there": WAIT % "",
    "q is used": WAIT % r"\(",
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("op", "name", "target", "removed"),
    [
        ("attention", "float16", SM80, r"__syncthreads\(\);"),
        ("attention", "float16", SM80, r"\w+_wait_group_0\(\);"),
        (
            "attention",
            "float32",
            SM80,
            r"__syncthreads\(\);(?=\s+for[^{]*\{[^{]*for[^{]*\{[^{]*if)",
        ),
        ("attention", "float16", SM90, r"\w+_cp_async_wait_group_\w+\(\);"),
        *(("attention", "float16", SM90, x) for x in RING_FAULTS.values()),
        ("attention", "float16", SM90, r"\w+_wait_group_sync_aligned_1\(\);"),
        ("attention", "float16", SM90, r"\w+_mbarrier_arrive_nocount_\w+\(\(.*;"),
        ("attention_backward", "float32", SM80, r"while \(1\) \{\s+if \(!\(\(seen[^}]*\}[^}]*\}"),
        ("decode", "float32", SM80, r"__syncthreads\(\);"),
    ],
    ids=[
        *("barrier", "copy", "inferred barrier", "queries", *RING_FAULTS),
        *("product", "release", "turn", "merge"),
    ],
)
def test_the_emulator_catches_a_missing_wait(op, name, target, removed, tmp_path):
    if not emulated_driver():
        pytest.skip("a real GPU may hang on these")
    spec = spec_of(op, name, 32, target)
    decisions = space_of(spec.family, target).default(spec)
    if removed in RING_FAULTS.values():  # Then q has one stage, and is read before any K.
        decisions = dataclasses.replace(decisions, holds_queries=1)
    generated = build_cuda.build_module(spec, decisions)
    broken, count = re.subn(removed, "", generated.source)
    assert count
    with using_gpu(target):
        bench = small_bench(spec)
        for name, source in (("sound", generated.source), ("broken", broken)):
            build_cuda.export(spec, generated._replace(source=source), tmp_path / f"{name}.so")
        bench.admit(tmp_path / "sound.so", "all waits")
        with pytest.raises(RuntimeError, match=r"is off by|the emulator found"):
            bench.admit(tmp_path / "broken.so", "one wait less")
