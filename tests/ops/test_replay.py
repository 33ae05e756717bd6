"""A call with a known layout skips its checks, and still does all that the operator would."""

import os

import numpy as np
import pytest
import torch

import tvm_attn
from tests.gpu.machine import emulated_driver, pretend_torch_has_gpu, using_gpu
from tests.support import D, normal, offsets, rotary_tables
from tvm_attn.ops import replay
from tvm_attn.runtime.cpu import using_tier

pytestmark = pytest.mark.cpu_only
WARM = 3  # The third call of a layout is the first replay.


@pytest.fixture
def replays(monkeypatch):
    """Lists what each replay has returned."""
    results, run = [], replay.Replay.run
    monkeypatch.setattr(replay.Replay, "run", lambda *x: results.append(run(*x)) or results[-1])
    return results


@pytest.fixture(params=["numpy", "torch", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """Turns an array into a tensor of one kind."""
    if request.param != "gpu":
        yield np.array if request.param == "numpy" else torch.tensor
        return
    with using_gpu("cuda-sm80", waits=False):
        if emulated_driver():
            pretend_torch_has_gpu(monkeypatch)
        elif not torch.cuda.is_available():
            pytest.skip("this PyTorch is built without CUDA")
        yield lambda x: torch.tensor(x, device="cpu" if emulated_driver() else "cuda")
        tvm_attn.synchronize()


def calls(seed):
    """Each function's arguments, whose contents follow the seed."""
    q, rows = normal((2, 4, 3, D), seed=seed), normal((6, 4, D), seed=seed)
    k, v = normal((2, 2, 2, 16, D), seed=seed)
    lengths, ends = np.array([9, 6]) + seed, offsets([seed, 6 - seed])
    table, (cos, sin) = np.array([[seed % 2], [1 - seed % 2]]), rotary_tables(16, 8)
    return {
        "attention": ([q, k, v], {"window": (3, 1), "align": "top_left", "return_lse": True}),
        "varlen_attention": ([rows, rows, rows + 1, ends, ends], {"causal": True}),
        "decode": ([q, k, v, lengths], {"page_table": table, "out": np.zeros_like(q)}),
        "paged_attention": ([rows, k, v, ends, lengths, table], {"scale": 0.3}),
        "write_cache": ([q[:, :2], q[:, 2:], k, v], {"starts": lengths}),
        "decode_step": ([normal((2, 8, D), seed=seed), k, v, lengths], {"cos": cos, "sin": sin}),
    }


def outcome(function, arguments, options, place):
    """Returns the results, and the arguments as the call has left them."""
    arguments = [*map(place, arguments)]
    options = {name: place(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    result = function(*arguments, **options)
    assert result is options.get("out", result)
    results = result if isinstance(result, tuple) else [] if result is None else [result]
    return [(type(x), x.dtype, x.tolist()) for x in (*results, *arguments)]


@pytest.mark.parametrize("name", calls(0))
def test_new_addresses_and_contents(name, place, replays):
    function = getattr(tvm_attn, name)
    for seed in range(5):
        expected = outcome(function.__wrapped__, *calls(seed)[name], place)
        assert outcome(function, *calls(seed)[name], place) == expected
    if "TVM_ATTN_RECORD" in os.environ:
        pytest.skip("a recorded call is never replayed")
    assert len(replays) >= 3 and replays[-1] is not replay._NOT_RUN


def warmed(*arguments, function=tvm_attn.attention, **options):
    for _ in range(WARM):
        function(*arguments, **options)


def assert_as_checked(*arguments, **options):
    expected = tvm_attn.attention.__wrapped__(*arguments, **options)
    assert tvm_attn.attention(*arguments, **options).tolist() == expected.tolist()


def test_tensors_that_once_shared_memory_are_not_confused(place):
    fused = place(normal((1, 2, 5, 3 * D)))
    q, k, v = (fused[..., n * D : (n + 1) * D] for n in range(3))
    for earlier in [(q, q, q), (q, k, v)]:
        for later in [(q, k, v), (v, q, k), (q, (fused + 1)[..., :D], v)]:
            warmed(*earlier)
            assert_as_checked(*later)


def test_what_python_reads_or_draws_is_done_each_time(place):
    q = place(normal((1, 2, 5, D)))
    for seed in range(2 * WARM):
        assert_as_checked(q, q, q, sinks=place(normal((2,), seed=seed)))
        assert_as_checked(place(normal((1, 2, D, 5), seed=seed)).swapaxes(2, 3), q, q)
    drawn = {str(tvm_attn.attention(q, q, q, dropout_p=0.5).tolist()) for _ in range(2 * WARM)}
    assert len(drawn) == 2 * WARM


def test_a_field_of_packed_records_is_copied_each_time():
    k = normal((1, 2, 5, D))
    for seed in range(2 * WARM):
        q = np.zeros(k.shape, [("flag", "u1"), ("value", "f4")])["value"]
        q[...] = normal(k.shape, seed=seed)
        assert_as_checked(q, k, k)


def test_the_checks_beyond_the_layout_still_hold():
    q, k, out = normal((3, 1, 2, 5, D))
    warmed(q, k, k, out=out, scale=1)
    with pytest.raises(ValueError, match="out: got a tensor that overlaps k"):
        tvm_attn.attention(q, k, k, out=k, scale=1)
    with pytest.raises(TypeError, match="scale: got True"):
        tvm_attn.attention(q, k, k, out=out, scale=True)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out: got a read-only tensor"):
        tvm_attn.attention(q, k, k, out=out, scale=1)


def test_bad_contents_get_the_operators_error(replays):
    (qkv, k, v, lengths), options = calls(0)["decode_step"]
    warmed(qkv, k, v, lengths, function=tvm_attn.decode_step, **options)
    before = k.copy()
    with pytest.raises(ValueError, match="lengths: got 16"):
        tvm_attn.decode_step(qkv + 1, k, v, np.array([3, 16]), **options)
    assert replays[-1] is replay._NOT_RUN and (k == before).all()


def test_pytorch_still_sees_what_it_has_to():
    q, k, v, out = (torch.randn(1, 2, 5, D) for _ in range(4))
    tracked = q.clone().requires_grad_()
    with torch.no_grad():
        warmed(tracked, k, v)
    assert tvm_attn.attention(tracked, k, v).requires_grad
    for other in (tracked, torch._neg_view(q), q.transpose(2, 3).contiguous().transpose(2, 3)):
        warmed(q, k, v)
        assert_as_checked(other, k, v)
    warmed(q, k, v)
    assert tvm_attn.attention(tracked, k, v).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_checked(q, k, v)
    traced = torch.jit.trace(lambda x: tvm_attn.attention(x, k, v), q, check_trace=False)
    assert torch.equal(traced(q + 1), tvm_attn.attention(q + 1, k, v))
    warmed(q, k, v, out=out)
    assert out._version == WARM


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.nested.nested_tensor([x[0]]),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
    ],
)
def test_a_tensor_without_strides_is_refused_after_plain_ones(convert):
    q, k, v = (torch.ones(1, 2, 5, D) for _ in range(3))
    warmed(q, k, v)
    with pytest.raises(TypeError, match="q: expected a plain strided tensor"):
        tvm_attn.attention(convert(q), k, v)


def test_a_replay_follows_the_tier_and_the_threads(set_threads, monkeypatch):
    q, asked = normal((1, 2, 300, D)), []
    warmed(q, q, q)
    with using_tier("generic"):
        assert_as_checked(q, q, q)
    monkeypatch.setattr("tvm_attn.runtime.library.get_num_threads", lambda: asked.append(3) or 3)
    assert_as_checked(q, q, q)
    assert len(asked) == 2
