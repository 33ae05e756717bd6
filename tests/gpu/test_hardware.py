"""What only a real GPU can show: full sizes, and the streams and graphs of the real libraries."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tvm_attn
from tests.gpu.machine import emulated_driver
from tests.support import assert_right, operands
from tvm_attn import reference
from tvm_attn.ops import replay

pytestmark = pytest.mark.gpu
_DELAY_CYCLES = 50_000_000


@pytest.fixture(autouse=True)
def _real_gpu(gpu):
    if emulated_driver() or not torch.cuda.is_available():
        pytest.skip("this needs a real GPU, and a PyTorch that is built for it")
    torch.manual_seed(0)
    yield
    tvm_attn.synchronize()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def assert_close(found, exact):
    assert (found - exact).abs().max() <= 4e-3 * exact.abs().max()


def exact_attention(q, k, v, **options):
    return sdpa(q.double(), k.double(), v.double(), enable_gqa=True, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_a_full_size_step_of_training_has_the_same_bits_each_time(causal):
    inputs = [randn(3, heads, 4099, 128).requires_grad_() for heads in (16, 4, 4)]
    dout = randn(3, 16, 4099, 128)

    def step():
        out = tvm_attn.attention(*inputs, causal=causal)
        return out, *torch.autograd.grad(out, inputs, dout)

    first = step()
    for _ in range(30):
        assert all(map(torch.equal, step(), first))
    for b in range(3):
        own = [x[b : b + 1].detach().double().requires_grad_() for x in inputs]
        out = exact_attention(*own, is_causal=causal)
        exact = out, *torch.autograd.grad(out, own, dout[b : b + 1].double())
        for one, other in zip(first, exact, strict=True):
            assert_close(one[b : b + 1], other)


def test_full_size_decoding_has_the_same_bits_each_time():
    q, k, v = randn(16, 32, 1, 128), randn(16, 8, 9000, 128), randn(16, 8, 9000, 128)
    lengths = torch.randint(1, 9001, (16,), device="cuda")
    first = tvm_attn.decode(q, k, v, lengths)
    for _ in range(200):
        assert torch.equal(tvm_attn.decode(q, k, v, lengths), first)
    for b, length in enumerate(lengths.tolist()):
        assert_close(first[b], exact_attention(q[b], k[b, :, :length], v[b, :, :length]))


def test_calls_follow_pytorchs_streams(monkeypatch):
    """Each input arrives late on its stream, so a launch on any other would read zeros."""
    q, k, v = (randn(2, 4, 300, 128) for _ in range(3))
    streams = [torch.cuda.Stream() for _ in range(2)]
    tvm_attn.attention(q, k, v)
    torch.cuda.synchronize()
    found, learned, learn = [], [], replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", lambda *x: learned.append(x) or learn(*x))
    for stream in streams * 4:
        with torch.cuda.stream(stream):
            late = torch.zeros_like(v)
            torch.cuda._sleep(_DELAY_CYCLES)
            found.append(tvm_attn.attention(q, k, late.copy_(v)))
    assert not streams[1].query() and len(learned) == len(streams)
    torch.cuda.synchronize()
    for out in found:
        assert_close(out, exact_attention(q, k, v))


def test_a_graph_of_a_step_of_training():
    inputs = [randn(2, 4, 300, 128).requires_grad_() for _ in range(3)]
    attend = partial(tvm_attn.attention, causal=True)
    graphed = torch.cuda.make_graphed_callables(attend, tuple(inputs))
    for _ in range(2):
        fresh = [randn(2, 4, 300, 128).requires_grad_() for _ in range(3)]
        found, exact = graphed(*fresh), exact_attention(*fresh, is_causal=True)
        assert_close(found, exact)
        dout = torch.randn_like(found)
        gradients = (torch.autograd.grad(x, fresh, dout.to(x.dtype)) for x in (found, exact))
        for one, other in zip(*gradients, strict=True):
            assert_close(one, other)


@pytest.mark.parametrize("how", ["no gradient", "autograd", "compiled"])
def test_each_replay_drops_other_pairs(how):
    """The weights are equal and V is the identity, so the result and dv both show the pattern."""
    q = torch.zeros(1, 1, 32, 32, dtype=torch.float16, device="cuda")
    eye = q + torch.eye(32, dtype=q.dtype, device="cuda")
    attend = partial(tvm_attn.attention, dropout_p=0.5)
    if how == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)

    def step():
        v = eye.clone().requires_grad_(how != "no gradient")
        out = attend(q, q, v)
        return out.detach(), torch.autograd.grad(out, v, eye)[0].mT if v.requires_grad else out

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, dv = step()
    patterns = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(out, dv)
        patterns.append(out > 0)
    assert 0.4 < (patterns[0] == patterns[1]).float().mean() < 0.6


def test_cupy_on_a_stream_and_in_a_graph():
    cupy = pytest.importorskip("cupy")
    host = operands("float16", D=128)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        q, k, v = map(cupy.asarray, host)
        out = tvm_attn.attention(q, k, v)
        assert isinstance(out, cupy.ndarray)
        assert_right(out.get(), None, reference.attention, *host)
        stream.begin_capture()
        tvm_attn.attention(q, k, v, out=out)
        graph = stream.end_capture()
        v.set(-host[2])
        graph.launch()
        assert_right(out.get(), None, reference.attention, *host[:2], -host[2])


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX is built without CUDA")
    host = operands("float16", D=128)
    out = tvm_attn.attention(*map(jax.numpy.asarray, host))
    assert isinstance(out, jax.Array) and out.device.platform == "gpu"
    assert_right(np.asarray(out), None, reference.attention, *host)
