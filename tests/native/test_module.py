"""A bundle's tvm-ffi module gives the bits of the Python functions, on the CPU and on a GPU."""

import shlex
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import tvm_ffi
from hypothesis import given
from hypothesis import strategies as st

import tvm_attn
from tests.gpu import arrays
from tests.gpu.machine import moving_arrays, using_gpu
from tests.native.c_api import QUANTS, good_calls
from tests.native.conftest import KERNELS, build
from tests.support import (
    D,
    assert_right,
    assert_same_bits,
    normal,
    offsets,
    operands,
    paged,
    reversed_in_memory,
    run_python,
    with_gaps,
)
from tvm_attn import reference
from tvm_attn.cli.main import main
from tvm_attn.runtime import cpu

pytestmark = pytest.mark.xdist_group("native")
LAYOUTS = [np.array, with_gaps, reversed_in_memory, np.asfortranarray]
ON_GPU = [KERNELS[n] for n in (0, 6, 12, 14, 16)]


class Module:
    """Takes keywords, and lays every tensor out in one way."""

    def __init__(self, folder, lay_out=None, on_gpu=False):
        self.module = tvm_ffi.load_module(str(folder / "tvm_attn.so"))
        self.lay_out, self.on_gpu = lay_out, on_gpu

    def __call__(self, function, *tensors, **options):
        values = [*tensors, *(x for pair in options.items() for x in pair)]
        hosts = {n: x for n, x in enumerate(values) if isinstance(x, np.ndarray)}
        laid = {n: self.lay_out(x) if self.lay_out and x.ndim else x for n, x in hosts.items()}
        placed = {n: arrays.asarray(x) if self.on_gpu else x for n, x in laid.items()}
        try:
            self.module[function](
                *(
                    tvm_ffi.from_dlpack(placed[n]) if n in placed else x
                    for n, x in enumerate(values)
                )
            )
        finally:
            for n, host in hosts.items():
                host[...] = placed[n].get() if self.on_gpu else placed[n]


@pytest.fixture(params=LAYOUTS)
def module(request, kernels):
    return Module(kernels, request.param)


@pytest.fixture(scope="module")
def gpu_kernels(tmp_path_factory):
    with using_gpu("cuda-sm80"):
        return build(tmp_path_factory.mktemp("gpu"), ON_GPU, "--target", "cuda-sm80")


@pytest.fixture(
    params=[*LAYOUTS, *(pytest.param((x,), marks=pytest.mark.gpu) for x in LAYOUTS[:3])]
)
def anywhere(request):
    """On a GPU, the Python functions that give the expected bits run there too."""
    on_gpu = isinstance(request.param, tuple)
    folder = request.getfixturevalue("gpu_kernels" if on_gpu else "kernels")
    with moving_arrays("cuda-sm80") if on_gpu else nullcontext():
        yield Module(folder, request.param[0] if on_gpu else request.param, on_gpu)


def compare(module, function, inputs, options, **differently):
    """`differently` has the module's options, where they are not Python's."""
    expected = getattr(tvm_attn, function)(*inputs, **options, return_lse=True)
    out, lse = map(np.zeros_like, expected)
    options = {name: x for name, x in options.items() if name != "window"}
    module(function, *inputs, out, **options, **differently, lse=lse)
    assert_same_bits(out, expected[0])
    assert_same_bits(lse, expected[1])
    return out, lse


@pytest.mark.parametrize("sinks", ["float16", "float32", "float64"])
def test_attention(anywhere, sinks):
    q, k, v = operands(L=20, S=40)
    inputs = q, k[:1], v[:1]
    options = {"align": "top_left", "scale": 0.1, "sinks": normal((4,), sinks), "window": (9, 2)}
    results = compare(anywhere, "attention", inputs, options, window_left=9, window_right=2)
    assert_right(*results, reference.attention, *inputs, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": normal((4, 1, 150)) > 0, "causal": True, "align": "bottom_right"},
        {"mask": normal((70, 150)), "scale": None},
        {"softcap": 3, "dropout_p": 0.3, "seed": -5},
        {"quantize": "int8"},
    ],
    ids=list,
)
def test_the_options_of_attention(module, options):
    compare(module, "attention", operands(), options)


@pytest.mark.parametrize("sizes", [{"L": 0}, {"S": 0}, {"B": 0}, {"L": 1, "S": 1, "H": 2}])
def test_tiny_sizes_in_the_other_layout(module, sizes):
    inputs = [x.swapaxes(1, 2) for x in operands(**sizes)]
    compare(module, "attention", inputs, {"layout": "blhd"})


def test_varlen_attention(module):
    rows = normal((30, 4, D)), *normal((2, 50, 2, D))
    ends = offsets([0, 10, 20]), offsets([5, 15, 30], "int64")
    compare(module, "varlen_attention", (*rows, *ends), {"causal": True})


def check_backward(module, inputs, dlse=None, **options):
    out, lse = tvm_attn.attention(*inputs, **options, return_lse=True)
    tensors = normal(out.shape), *inputs, out, lse
    gradients = [np.full_like(x, np.nan) for x in inputs]
    module("attention_backward", *tensors, *gradients, **options, dlse=dlse)
    expected = tvm_attn.attention_backward(*tensors, **options, dlse=dlse)
    for found, wanted in zip(gradients, expected, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize("queries", [0, 20])
def test_attention_backward(anywhere, queries):
    inputs = operands(L=queries, S=20)
    check_backward(anywhere, inputs, normal((2, 4, queries)), causal=True, align="top_left")


def test_backward_with_shared_keys_and_a_huge_lse(module):
    q, k, v = (x.swapaxes(1, 2) for x in operands())
    mask = np.where(np.arange(70)[:, None] % 3, 0, -1e9).astype("f4")
    check_backward(module, (q, k[:1], v[:1]), mask=mask, layout="blhd")


def test_quantized_attention(module):
    (*inputs, out), options, _ = good_calls()["quantized_attention"]
    pairs, mask = {f"{x}_quant": pair for x, pair in QUANTS.items()}, normal((5, 8))
    module("quantized_attention", *inputs, out, **options, mask=mask)
    expected = tvm_attn.quantized_attention(*inputs, **pairs, mask=mask)
    assert_same_bits(out, expected)
    mask[4, 7] = np.nan
    with pytest.raises(ValueError, match="mask: got NaN"):
        module("quantized_attention", inputs[0][::-1], *inputs[1:], out, **options, mask=mask)
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False, "partition_size": 32},
        {"mask": normal((2, 1, 3, 140)) > 0, "sinks": normal((4,))},
        {"beam_table": np.arange(300).reshape(2, 150) % 2},
    ],
    ids=list,
)
def test_decode(module, options):
    compare(module, "decode", (*operands(L=3), np.array([140, 7])), options)


def test_decode_from_a_narrow_paged_cache(module):
    q, *caches = operands(L=1)
    k, v, table = paged([x.astype("f2") for x in caches], [150, 7], 16)
    options = {"page_table": table, "window": (40, 0)}
    compare(module, "decode", (q, k, v, np.array([150, 7])), options, window_left=40)


def mixed_batch():
    k, v, table = paged(operands(B=3)[1:], [150, 0, 60], 16)
    return normal((41, 4, D)), k, v, offsets([1, 0, 40]), np.array([150, 0, 60]), table


def test_paged_attention(anywhere):
    compare(anywhere, "paged_attention", mixed_batch(), {})
    q, *caches, ends, lengths, table = mixed_batch()
    out = np.ones_like(q)
    with pytest.raises(ValueError, match=r"length"):
        anywhere("paged_attention", q, *caches, ends, lengths + 999, table, out)
    assert (out == 1).all()


def test_a_tree(module):
    tree = np.concatenate([np.eye(1, 40, dtype=bool), np.eye(40, dtype=bool)])
    tree[:, 0] = True
    compare(module, "paged_attention", mixed_batch(), {"tree_mask": tree})


@pytest.mark.parametrize("scales", [(2, 2, 8), (2, 1, 8), (2, 1), None], ids=str)
def test_an_int8_cache_is_written_and_read(anywhere, scales):
    def fresh():
        k_scale, v_scale = np.full((2, *scales), 0.03, "f4") if scales else (0.03, 0.04)
        return np.zeros((2, 2, 2, 8, D), "int8"), {"k_scale": k_scale, "v_scale": v_scale}

    new, options = normal((2, 2, 2, 5, D)), {"counts": np.array([5, 2])}
    (caches, own), (expected, their) = fresh(), fresh()
    anywhere("write_cache", *new, *caches, **options, **own)
    tvm_attn.write_cache(*new, *expected, **options, **their)
    assert_same_bits(caches, expected)
    assert_same_bits(np.array([*own.values()]), np.array([*their.values()]))
    compare(anywhere, "decode", (normal((2, 4, 1, D)), *caches, options["counts"]), own)


def test_float8_keys_and_4_bit_values_are_written_and_read(kernels):
    module = Module(kernels)
    new = torch.from_numpy(normal((2, 2, 2, 5, D)))
    q, lengths = torch.from_numpy(normal((2, 4, 1, D))), torch.tensor([5, 2])
    results = []
    for call in module, lambda name, *x, **y: getattr(tvm_attn, name)(*x, **y):
        k = torch.zeros(2, 2, 8, D, dtype=torch.float8_e4m3fn)
        v = torch.zeros(2, 2, 8, D // 2, dtype=torch.uint8)
        v_scale, out = torch.zeros(2, 2, 8, 4), torch.empty_like(q)
        call("write_cache", *new, k, v, v_scale=v_scale)
        with pytest.raises(ValueError, match="v_scale: got shape"):
            call("write_cache", *new, k, v, v_scale=v_scale[..., 0])
        if call is module:
            call("decode", q, k, v, lengths, out, v_scale=v_scale)
        else:
            call("decode", q, k, v, lengths, out=out, v_scale=v_scale)
        results.append([k.view(torch.uint8), v, v_scale, out])
    assert all(map(torch.equal, *results)) and out.any()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 2), {"slots": np.array([3, -1, 0, 15, 8, 9, 1])}),
        ((7, 2), {"cu_seqlens": offsets([3, 4]), "starts": np.array([5, 1])}),
        ((2, 3, 2), {"layout": "blhd", "page_table": np.array([[1], [0]])}),
    ],
)
@pytest.mark.parametrize("has_values", [False, True])
def test_write_cache(module, shape, options, has_values):
    k, v = normal((2, *shape, D))
    caches, expected = np.zeros((2, 2, 2, 2, 8, D), "f2")
    for write, (k_cache, v_cache) in [
        (lambda *x, **y: module("write_cache", *x, **y), caches),
        (tvm_attn.write_cache, expected),
    ]:
        write(k, v if has_values else None, k_cache, v_cache if has_values else None, **options)
    assert caches.any()
    assert_same_bits(caches, expected)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 2)), min_size=8, max_size=8))
def test_just_the_caches_that_share_memory_are_refused(kernels, slices):
    memory, sizes = np.zeros((6, 6, 8, 3 * D), "f4"), (2, 2, 3, D)
    caches = [
        memory[tuple(slice(a, a + n * step, step) for n, (a, step) in zip(sizes, own, strict=True))]
        for own in (slices[:4], slices[4:])
    ]
    refusal = pytest.raises(ValueError, match="k_cache: got a tensor that overlaps v_cache")
    with refusal if np.shares_memory(*caches) else nullcontext():
        Module(kernels)("write_cache", *normal((2, 2, 2, 1, D)), *caches)


@pytest.mark.parametrize(
    ("function", "place", "value", "message"),
    [
        ("attention", 1, normal((2, 3, 8, D)), "k: got 3 heads, expected a divisor of q's 4"),
        ("attention", 3, normal((2, 4, 6, D)), r"out: got shape \[2, 4, 6, 32\], expected"),
        ("attention", 0, 1.5, "q: got another kind of value, expected a tensor"),
        ("attention", "window", (3, 0), "pass window_left and window_right"),
        ("attention", "align", None, "align: got none, but causal"),
        ("attention", "casual", True, "attention has no option 'casual'; its options are: mask"),
        ("attention", "dropout_p", 0.5, "seed: got none with dropout"),
        ("attention", "scale", True, "scale: got a bool, expected a real number"),
        ("varlen_attention", 4, offsets([9, -2]), "cu_seqlens_k: got 7 at index 2"),
        ("decode", 3, np.array([8, 9]), "lengths: got 9 for sequence 1, expected 0 to 8"),
        ("decode", "page_table", np.array([[0], [2]]), r"got 2 at \[1, 0\], expected a page"),
        ("decode", "k_scale", 0.5, "k_scale: got a scale, expected none"),
        ("paged_attention", 4, np.array([8, 3]), "got 3 for sequence 1, expected at least its 4"),
        ("write_cache", "slots", np.arange(7) + 10, "slots: got 16 for token 6"),
        ("write_cache", "slots", np.zeros(7, int), "got 0 for both token 0 and token 1"),
        ("write_cache", 3, None, "v_cache: got none, expected a tensor"),
    ],
)
def test_an_error_names_its_cause(kernels, function, place, value, message):
    tensors, options, written = good_calls()[function]
    before = np.concatenate([x.ravel() for x in written])
    (options if isinstance(place, str) else tensors)[place] = value
    with pytest.raises((TypeError, ValueError), match=message):
        Module(kernels)(function, *tensors, **options)
    assert_same_bits(np.concatenate([x.ravel() for x in written]), before)


def test_a_refused_write_names_its_cause(kernels):
    new, caches = normal((2, 2, 2, 3, D)), np.zeros((2, 2, 2, 8, D), "int8")
    scales = {"k_scale": 0.1, "v_scale": 0.1}
    with pytest.raises(ValueError, match="page_table: a sequence would write to a slot"):
        Module(kernels)("write_cache", *new, *caches.astype("f4"), page_table=np.zeros((2, 1), int))
    new[1, 1, 0, 2, 5] = np.inf
    with pytest.raises(ValueError, match="v: got NaN or infinity in token 2 of sequence 1"):
        Module(kernels)("write_cache", *new, *caches, **scales)
    assert not caches.any()


def test_arguments_that_do_not_pair_up(kernels):
    attention, tensors = Module(kernels).module.attention, good_calls()["attention"][0]
    for arguments, message in [
        (tensors[:3], "got 3 arguments, expected the tensors q k v out"),
        ([*tensors, "causal"], "causal: got no value"),
        ([*tensors, 1, 2], "argument 5 is not the name of an option"),
        ([*tensors, "scale", 1, "scale", 2], "scale: got two values"),
    ]:
        with pytest.raises(TypeError, match=message):
            attention(*arguments)


@pytest.mark.parametrize("loader", ["tvm_ffi.load_module", "tvm.runtime.load_module"])
def test_it_needs_none_of_our_python(kernels, loader):
    code = f"""
        import os, sys, numpy as np, {loader.partition(".")[0]}
        sys.modules["tvm_attn"] = None
        os.chdir(os.environ["FOLDER"])
        module = {loader}("./tvm_attn.so")
        os.chdir("/")
        q, out = np.ones((2, 1, 2, 300, {D}), "float32")
        module["attention"](q, q, 3 * q, out, "causal", True, "scale", 0.1)
        assert np.allclose(out, 3)
    """
    run_python(code, FOLDER=kernels)


@pytest.mark.parametrize("folder", ["kernels", pytest.param("gpu_kernels", marks=pytest.mark.gpu)])
def test_a_raw_kernel_refuses_other_arguments(folder, request, tmp_path):
    path = shutil.copy(next(request.getfixturevalue(folder).glob("attention-*")), tmp_path)
    kernel = tvm_ffi.load_module(str(path)).main
    for arguments in (operands(), [], [0] * 48):
        with pytest.raises(TypeError, match=r"raw kernel.*tvm_attn\.so"):
            kernel(*arguments)


def test_a_missing_kernel_gives_the_line_that_adds_it(tmp_path):
    folder = tmp_path / "it's $empty"
    assert main(["build", "--no-kernels", "-o", str(folder)]) == 0
    inputs, out = operands(), np.zeros((2, 4, 70, D), "f4")
    with pytest.raises(ValueError, match="has no kernel for this call") as refusal:
        Module(folder)("attention", *inputs, out, mask=np.ones(1, bool))
    assert main(shlex.split(str(refusal.value).splitlines()[-1])[1:]) == 0
    renewed = shutil.copytree(folder, tmp_path / "renewed")  # This process has the old one loaded.
    compare(Module(renewed), "attention", inputs, {"mask": np.ones(1, bool)})


def test_a_kernel_of_a_higher_tier_is_never_run(kernels, monkeypatch):
    if cpu.supported_tiers() == ["generic"]:
        pytest.skip("this CPU has one tier")
    monkeypatch.setenv("TVM_ATTN_TARGET", "generic")
    with pytest.raises(ValueError, match=r"(?s)no kernel .* that runs here.*--target generic"):
        Module(kernels)("attention", *good_calls()["attention"][0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "does not match its checksum"),
        (lambda path: path.write_bytes(b"?" + path.read_bytes()[1:]), "does not match"),
        (lambda path: path.unlink(), "cannot read decode-.*No such file"),
    ],
)
def test_a_damaged_kernel_is_not_loaded(kernels, tmp_path, damage, message):
    folder = shutil.copytree(kernels, tmp_path / "copy")
    for path in folder.glob("decode-*"):
        damage(path)
    with pytest.raises(ValueError, match=message):
        Module(folder)("decode", *good_calls()["decode"][0])
