"""The functions on a KV cache in compiled and recorded graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import tvm_attn
from tests.torch.support import only_in_the_full_grid, randn

pytestmark = pytest.mark.filterwarnings("ignore")
SCALES = ["k_scale", "v_scale"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def state(batch=2, capacity=24):
    """A step's `qkv`, caches of two KV heads, and their lengths."""
    caches = randn(2, batch, 2, capacity, 32)
    return randn(batch, 8, 32), caches[0].clone(), caches[1].clone(), torch.arange(batch) + 9


def test_one_timestep_for_all_rows():
    step = compiled(tvm_attn.decode_step, dynamic=True)
    (qkv, *caches, _), (_, *others, _) = state(), state()
    for t in (9, 10):
        with torch.compiler.set_stance("fail_on_recompile" if t > 9 else "default"):
            out = step(qkv, *caches, t)
        assert torch.equal(out, tvm_attn.decode_step(qkv, *others, torch.full((2,), t)))


def serve(qkv, k_cache, v_cache, lengths, **scales):
    """Each function reads what the one before it wrote."""
    q, k, v = qkv.split((4, 2, 2), 1)
    caches, offsets = (k_cache, v_cache), torch.arange(len(qkv) + 1)
    before = tvm_attn.decode(q[:, :, None], *caches, lengths, **scales)
    tvm_attn.write_cache(k[:, :, None], v[:, :, None], *caches, starts=lengths, **scales)
    stepped = tvm_attn.decode_step(
        2 * qkv, *caches, lengths + 1, window=(5, None), return_lse=True, **scales
    )
    tvm_attn.copy_slots(*caches, lengths[:1], offsets[:1], **scales)
    paged = tvm_attn.paged_attention(
        q, *caches, offsets, lengths + 2, None, scale=0.3, return_lse=True, **scales
    )
    return before, *stepped, *paged


def assert_same_effect(function, eager, make):
    ours, expected = make(), make()
    torch.testing.assert_close(function(*ours), eager(*expected), atol=0, rtol=0)
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_writes_and_reads_in_order(dynamic, request):
    only_in_the_full_grid(request, dynamic)
    function = compiled(serve, dynamic=dynamic)
    for sizes in ((2, 24), (3, 40)):
        assert_same_effect(function, serve, lambda sizes=sizes: state(*sizes))


def test_inductor_does_not_copy_a_cache():
    def step(qkv, k_cache, v_cache, lengths):
        return tvm_attn.decode_step(qkv, k_cache, v_cache, lengths)

    qkv, k_cache, v_cache, lengths = state()
    out, (code,) = run_and_get_code(compiled(step, "inductor"), qkv, k_cache, v_cache, lengths)
    assert "empty_strided_cpu((" not in code and "cpp_fused" not in code
    for b, length in enumerate(lengths):
        assert torch.equal(torch.cat([k_cache[b, :, length], v_cache[b, :, length]]), qkv[b, 4:])
        k, v = (x[b, :, : length + 1].double() for x in (k_cache, v_cache))
        exact = F.scaled_dot_product_attention(qkv[b, :4, None].double(), k, v, enable_gqa=True)
        torch.testing.assert_close(out[b], exact[:, 0].float())


@pytest.mark.parametrize("dynamic", [True, False])
def test_inductor_writes_the_layer_that_a_graph_picks(dynamic, request):
    only_in_the_full_grid(request, not dynamic)

    def layers(batch, capacity):
        """The stacks are views too, so each layer has two offsets to add up."""
        qkv, *caches, lengths = state(batch, capacity)
        return qkv, *(torch.stack([x, -x, x / 2, x / 3])[1:] for x in caches), lengths

    def step(qkv, k_caches, v_caches, lengths):
        return [tvm_attn.decode_step(qkv, k_caches[n], v_caches[n], lengths) for n in (1, 2)]

    function = compiled(step, "inductor", dynamic=dynamic)
    with torch._inductor.config.patch(fx_graph_cache=False):
        for sizes in ((2, 24), (3, 40)):
            assert_same_effect(function, step, lambda sizes=sizes: layers(*sizes))


def test_both_caches_may_be_views_of_one_tensor():
    def joined():
        qkv, *caches, lengths = state()
        return qkv, torch.stack(caches, 1), lengths

    def step(qkv, both, lengths):
        return serve(qkv, both[:, 0], both[:, 1], lengths)

    assert_same_effect(compiled(step), step, joined)


@pytest.mark.parametrize(
    "scale",
    [
        lambda: 0.05,
        lambda: torch.full((2, 1), 0.05),
        lambda: torch.tensor(0.05).expand(2, 2, 24),
        lambda: torch.full((2, 2, 24), 0.05),
        lambda: torch.full((2, 1, 24), 0.05),
    ],
    ids=["number", "head", "expanded", "slot", "shared"],
)
def test_an_int8_cache_and_its_scales(scale, request):
    only_in_the_full_grid(request, request.node.callspec.id != "slot")

    def quantized():
        qkv, *caches, lengths = state()
        return qkv, *((x * 20).to(torch.int8) for x in caches), lengths, scale(), scale()

    def step(qkv, k_cache, v_cache, lengths, k_scale, v_scale):
        return serve(qkv, k_cache, v_cache, lengths, k_scale=k_scale, v_scale=v_scale)

    assert_same_effect(compiled(step), step, quantized)


def test_mods_see_tensors_that_the_graph_computes(request):
    only_in_the_full_grid(request)

    def step(qkv, k_cache, v_cache, lengths):
        slopes = qkv[0, :4, 0].abs()
        mods = {
            "score_mod": lambda score, b, h, i, j: score + slopes[h] * (j - i),
            "mask_mod": lambda b, h, i, j: j != lengths[b] - 2,
        }
        stepped = tvm_attn.decode_step(qkv, k_cache, v_cache, lengths, **mods)
        q = qkv[:, :4, None]
        return stepped, *tvm_attn.decode(q, k_cache, v_cache, lengths + 1, return_lse=True, **mods)

    function = compiled(step)
    for sizes in ((2, 24), (3, 40)):
        assert_same_effect(function, step, lambda sizes=sizes: state(*sizes))


def test_out_is_written():
    def step(qkv, k_cache, v_cache, lengths, out):
        assert tvm_attn.decode_step(qkv, k_cache, v_cache, lengths, out=out) is out

    assert_same_effect(compiled(step), step, lambda: (*state(), torch.zeros(2, 4, 32)))
    with pytest.raises(Exception, match="out: got shape"):
        compiled(step)(*state(), torch.zeros(2, 2, 4, 32))


def test_the_operators_declare_what_they_write():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function.namespace == "tvm_attn":
                calls[function] = arguments
            return function(*arguments, **options or {})

    calls = {}
    with Recorder():
        serve(*state())
    written = {x.name(): [one.name for one in x._schema.arguments if one.is_write] for x in calls}
    everything = ["k_cache", "v_cache", *SCALES]
    assert written == {
        "tvm_attn::decode": [],
        "tvm_attn::write_cache": everything,
        "tvm_attn::decode_step": everything,
        "tvm_attn::copy_slots": everything,
        "tvm_attn::paged_attention": [],
    }
    for call in calls.items():
        torch.library.opcheck(*call, test_utils=("test_schema", "test_faketensor"))


def test_tracers_record_the_operators():
    class Server(torch.nn.Module):
        forward = staticmethod(serve)

    for graph in (
        make_fx(lambda *tensors: serve(*tensors))(*state()),
        torch.export.export(Server(), state()).module(),
    ):
        assert_same_effect(graph, serve, lambda: [x.flip(0) for x in state()])


def test_a_compiled_call_refuses_what_an_eager_one_does():
    qkv, k_cache, v_cache, lengths = state()
    kept = k_cache.clone()
    with pytest.raises(ValueError, match="lengths"):
        compiled(tvm_attn.decode_step)(qkv, k_cache, v_cache, lengths + 14)
    scales = {name: torch.ones(2, 1, 24).expand(2, 2, 24) for name in SCALES}
    with pytest.raises(Exception, match="k_scale: got scales that are expanded"):
        compiled(tvm_attn.decode_step)(qkv, k_cache.char(), v_cache.char(), lengths, **scales)
    with pytest.raises(Exception, match="qkv: got a tensor that requires grad"):
        compiled(tvm_attn.decode_step)(qkv.requires_grad_(), k_cache, v_cache, lengths)
    assert torch.equal(k_cache, kept)
    out = compiled(tvm_attn.decode)(qkv[:, :4, None], k_cache, v_cache, lengths)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()
