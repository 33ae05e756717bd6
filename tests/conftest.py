"""The grid of tiers and dtypes, and the settings that all tests share."""

import os
import random
import signal
from contextlib import nullcontext

import hypothesis
import pytest

from tests.gpu.machine import moving_arrays
from tvm_attn.runtime.cpu import using_tier
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import CUDA_TARGETS, FLOAT_DTYPES
from tvm_attn.tiers import TIERS

pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,  # a first call compiles
    max_examples=40,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


_ON_ANY_GPU = pytest.mark.gpu, pytest.mark.xdist_group("cuda")


def pytest_addoption(parser):
    parser.addoption("--full-grid", action="store_true", help="run every dtype on every tier")
    parser.addoption("--grid-seed", type=int, default=0, help="chooses the sample of the grid")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: an operator test that has no cell on a GPU")
    config.addinivalue_line("markers", "gpu: runs on a GPU, or on its emulator")
    # Kept between runs, and apart from the user's own kernels and tuning records.
    os.environ["TVM_ATTN_CACHE"] = str(config.rootpath / ".tests_cache")
    os.environ.pop("TVM_ATTN_TARGET", None)
    # Test processes share the cores, and OpenMP threads that spin would starve each other.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    # A shell's background job ignores Ctrl-C, and the tests' processes would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("full_grid"):
        return
    cases = {}
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases.setdefault((item.path.name, item.originalname, *marker.args), []).append(item)
    dropped = set()
    for (_, name, count), own in cases.items():
        dropped |= {*own} - {*_draw(config, name).sample(own, min(count, len(own)))}
    config.hook.pytest_deselected(items=[*dropped])
    items[:] = [item for item in items if item not in dropped]


def pytest_generate_tests(metafunc):
    test, config, module = metafunc.definition, metafunc.config, metafunc.module.__name__
    on_gpu = test.path.parent.name in ("ops", "tracing") and not test.get_closest_marker("cpu_only")
    if "dtype" in metafunc.fixturenames:
        only = test.get_closest_marker("dtypes")
        dtypes, marks = (only.args, only.kwargs) if only else (FLOAT_DTYPES, {})
        cells = _cells(config, module, dtypes, marks.get("integer"))
        cells += _cuda_cells(config, module, dtypes) if on_gpu else []
        metafunc.parametrize("dtype", [_param(cell, *cell) for cell in cells], indirect=True)
    elif on_gpu and config.getoption("full_grid"):
        targets = [pytest.param(None, id="cpu"), pytest.param("gpu", id="cuda", marks=_ON_ANY_GPU)]
        metafunc.parametrize("_target", targets, indirect=True)


def _param(value, target, dtype):
    """One worker takes a whole cell, so that two do not compile the same kernels."""
    name = f"{target}-{dtype}"
    marks = [pytest.mark.xdist_group(name), *[pytest.mark.gpu] * (target in CUDA_TARGETS)]
    return pytest.param(value, id=name, marks=marks)


def _cells(config, module, dtypes, is_integer):
    """The full grid has every tier with each dtype. A sample has two tiers, seeded per file."""
    general = [tier for tier in TIERS if not TIERS[tier].byte_dot]
    cells = [(tier, "bfloat16") for tier in TIERS if TIERS[tier].bf16_dot and "bfloat16" in dtypes]
    if is_integer:
        general, cells = [*general, "avx2_vnni", "avx512_vnni", "amx"], []
    if config.getoption("full_grid"):
        return cells + [(tier, dtype) for tier in general for dtype in dtypes]
    draw = _draw(config, module)
    order = draw.sample(dtypes, len(dtypes))
    return draw.sample(cells + [(tier, order[n % len(order)]) for n, tier in enumerate(general)], 2)


def _cuda_cells(config, module, dtypes):
    """The targets differ only in 16 bits."""
    narrow = [("cuda-sm90", dtype) for dtype in dtypes if "float16" in dtype]
    cells = [("cuda-sm80", dtype) for dtype in dtypes if dtype != "float64"] + narrow
    if config.getoption("full_grid") or not cells:
        return cells
    return [_draw(config, module).choice(cells)]


def _draw(config, module):
    return random.Random(f"{config.getoption('grid_seed')} {module}")


@pytest.fixture
def dtype(request):
    """A dtype of the grid. The test's calls run on that cell's tier."""
    tier, name = request.param
    with (moving_arrays if tier in CUDA_TARGETS else using_tier)(tier):
        yield numpy_dtype(name)


@pytest.fixture(autouse=True)
def _target(request):
    """In the full grid, an operator test that has no dtype runs on a GPU too."""
    with moving_arrays() if getattr(request, "param", None) else nullcontext():
        yield


@pytest.fixture
def set_threads(monkeypatch):
    """`set_num_threads`, undone after the test."""
    from tvm_attn.runtime import threads

    monkeypatch.setattr(threads, "_requested", None)
    return threads.set_num_threads
