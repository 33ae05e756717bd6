"""`tvm_attn.relax.compile`, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
import transformers
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from tvm import relax, te, tirx

import tvm_attn.onnx
import tvm_attn.relax
from tests.onnx.support import assert_close
from tests.relax.test_fuse_attention import module_of
from tests.support import D, normal

pytestmark = pytest.mark.xdist_group("onnx")
B, L = (tirx.Var(x, "int64") for x in "BL")
op, nn = relax.op, relax.op.nn
functional = torch.nn.functional


def compiled(module, folder, **options):
    tvm_attn.relax.compile(module, folder / "model.so", **options)
    return tvm_attn.onnx.load(folder / "model.so")


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        widths = {"hidden_size": 2 * D, "intermediate_size": 80, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **widths)
        self.bert = transformers.BertModel(config)

    def forward(self, ids, mask):
        return self.bert(ids, attention_mask=mask)[:2]


@torch.no_grad()
def test_an_exported_encoder_with_any_sizes(tmp_path):
    """Relax loses the shapes in this one, from the sum with the position embeddings on."""
    torch.manual_seed(0)
    encoder, ids = Encoder().eval(), torch.ones(2, 9, dtype=torch.long)
    sizes = {0: Dim("batch"), 1: Dim("tokens", max=512)}
    program = torch.export.export(encoder, (ids, ids.clone()), dynamic_shapes=(sizes, sizes))
    model = compiled(tvm_attn.relax.from_exported_program(program), tmp_path)
    assert (len(model.report.fused), model.report.left) == (1, [])
    assert [x.name for x in model.get_outputs()] == ["output_0", "output_1"]
    for lengths in ([1], [7, 3], [70, 1, 33]):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(99, mask.shape)
        exact = [x.float().numpy() for x in encoder.double()(ids, mask)]
        assert_close(model.run(None, {"ids": ids.numpy(), "mask": mask.numpy()}), exact)
    with pytest.raises(ValueError, match=r"\(take\): an index is outside an axis of size 99"):
        model.run(None, {"ids": np.array([[99]]), "mask": np.array([[1]])})


GAIN, SHIFT, FILTERS = normal((6,), seed=1), normal((6,), seed=2), normal((4, 3, 2, 2), seed=3)
PLACES = np.array([2, -1, 0])
gain, shift, filters, places = map(relax.const, (GAIN, SHIFT, FILTERS, PLACES))
GAIN, SHIFT, FILTERS = (torch.tensor(x).double() for x in (GAIN, SHIFT, FILTERS))
# Each is an operator on `[B,6,L,6]`, and its definition.
OPERATORS = {
    "layer_norm": (
        lambda x: nn.layer_norm(x, gain, shift, [1]),
        lambda x: functional.layer_norm(x.transpose(1, 3), [6], GAIN, SHIFT).transpose(1, 3),
    ),
    "rms_norm": (lambda x: nn.rms_norm(x, gain), lambda x: functional.rms_norm(x, [6], GAIN, 1e-5)),
    "group_norm": (
        lambda x: nn.group_norm(x, gain, shift, 3, 1, [2, 3]),
        lambda x: functional.group_norm(x, 3, GAIN, SHIFT),
    ),
    "instance_norm": (
        lambda x: nn.instance_norm(x, gain, shift, 1, [2, 3]),
        lambda x: functional.instance_norm(x, weight=GAIN, bias=SHIFT),
    ),
    "std": (lambda x: op.std(x, [1, 3]), lambda x: x.std((1, 3), correction=0)),
    "conv2d": (
        lambda x: nn.conv2d(x, filters, (2, 1), (1, 0), (1, 2), 2),
        lambda x: functional.conv2d(x, FILTERS, None, (2, 1), (1, 0), (1, 2), 2),
    ),
    "resize2d": (
        lambda x: op.image.resize2d(x, (5, 9), method="cubic"),
        lambda x: functional.interpolate(x, (5, 9), mode="bicubic"),
    ),
    "silu": (lambda x: nn.silu(op.square(x)), lambda x: functional.silu(x * x)),
    "floor_mod": (
        lambda x: op.floor_mod(x, gain) + op.floor_divide(x, gain),
        lambda x: x % GAIN + x // GAIN,
    ),
    "split": (lambda x: op.split(x, [1, 4], 3)[1], lambda x: x[..., 1:4]),
    "stack": (lambda x: op.stack([x, op.ones_like(x)], -2), lambda x: torch.stack([x, x**0], -2)),
    "tile": (lambda x: op.tile(x, [2, 1]), lambda x: x.tile(2, 1)),
    "repeat": (lambda x: op.repeat(x, 2, 2), lambda x: x.repeat_interleave(2, 2)),
    "flip": (lambda x: op.flip(x, 2), lambda x: x.flip(2)),
    "slice": (
        lambda x: op.strided_slice(x, [2, 3], [-2, 1], [99, -1]),
        lambda x: x[..., -2:, 1:-1],
    ),
    "triu": (lambda x: op.triu(x, 1), lambda x: x.triu(1)),
    "pad": (
        lambda x: nn.pad(x, [0, 0, 0, 0, 1, 2, 3, 0], pad_value=2.0),
        lambda x: functional.pad(x, [3, 0, 1, 2], value=2.0),
    ),
    "take": (lambda x: op.take(x, relax.const(-2), 1), lambda x: x[:, -2]),
    "clipped take": (lambda x: op.take(x, places, 3, "clip"), lambda x: x[..., [2, 0, 0]]),
    "index_put": (
        lambda x: op.index_put(
            x, (places * relax.const(0, "int32"), places) * 2, op.ones([3], "float32")
        ),
        lambda x: x.index_put(
            (torch.tensor(0 * PLACES), torch.tensor(PLACES)) * 2, torch.ones(3).double()
        ),
    ),
    "scatter_elements": (
        lambda x: op.scatter_elements(x, op.astype(x > -x, "int64"), op.tanh(x), 3, "add"),
        lambda x: x.scatter_add(3, (x > 0).long(), x.tanh()),
    ),
    "sort": (lambda x: op.sort(x, 2), lambda x: x.sort(2).values),
    "TVM's own code": (lambda x: op.atan(x), torch.atan),
    "TensorIR": (
        lambda x: relax.BlockBuilder.current().call_te(
            lambda y: te.compute(y.shape, lambda *n: y[n] * 3), x
        ),
        lambda x: 3 * x,
    ),
}


@pytest.mark.parametrize("names", [list(OPERATORS)[n::3] for n in range(3)], ids=range(3))
def test_operators(names, request, tmp_path):
    if "layer_norm" not in names and not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    module = module_of(lambda x: relax.Tuple([OPERATORS[n][0](x) for n in names]), (B, 6, L, 6))
    model = compiled(module, tmp_path)
    for shape in ((1, 6, 1, 6), (3, 6, 7, 6)):
        x = normal(shape)
        for name, result in zip(names, model.run(None, {"x0": x}), strict=True):
            exact = OPERATORS[name][1](torch.tensor(x).double()).float().numpy()
            np.testing.assert_allclose(result, exact, atol=2e-5, strict=True, err_msg=name)


@pytest.mark.parametrize("largest", [True, False])
def test_top_k_keeps_ties_in_order_and_ranks_nan_highest(largest, tmp_path):
    body = lambda x: op.topk(x, 3, 0, largest=largest, dtype="int64")  # noqa: E731
    model = compiled(module_of(body, (L, 2)), tmp_path)

    @settings(max_examples=100)
    @given(st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0, 1, 2, -3]), min_size=3))
    def agrees(column):
        x = torch.tensor([column, column[::-1]], dtype=torch.float32).T
        exact = x.sort(dim=0, descending=largest, stable=True)
        assert_close(model.run(None, {"x0": x.numpy()}), [one[:3].numpy() for one in exact], 0)

    agrees()
    with pytest.raises(ValueError, match=r"\(topk\): it needs 3 entries of an axis that has 2"):
        model.run(None, {"x0": normal((2, 2))})


def test_every_obstacle_is_listed_at_once(tmp_path):
    def body(x, wide):
        outside = relax.call_dps_packed("my_function", [x], relax.TensorType((B, 4), "float32"))
        lists = [op.nonzero(y) for y in (x, op.exp(outside))]
        return relax.Tuple([*lists, nn.attention(wide, wide, wide)])

    with pytest.raises(ValueError) as raised:
        compiled(module_of(body, (B, 4), (1, L, 1, 2048)), tmp_path)
    lists, outside, attention = str(raised.value).splitlines()
    assert "(call_dps_packed): it calls a function of TVM's runtime" in outside
    assert "(nonzero) and 1 more like it: there is no CPU code" in lists
    assert "(nn.attention): the head sizes are (2048, 2048)" in attention
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ("model.onnx", {}, "module: got str"),
        (tvm.IRModule(), {}, "no Relax function named main"),
        (module_of(op.exp, (B,)), {"target": "cuda-sm80"}, "target: got 'cuda-sm80'"),
        (module_of(op.exp, (B,)), {"keep_cache": True}, "keep_cache: no output"),
        (module_of(op.exp, (None, "float32")), {}, "'x0': it is no tensor with a known shape"),
        (module_of(op.exp, (B, B + 1)), {}, "'x0': one of its sizes is a formula"),
        (module_of(op.shape_of, (B,)), {}, "expected only tensors"),
    ],
)
def test_bad_arguments(module, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(module, tmp_path, **options)


def test_bytes_wrap_before_a_product_as_they_are_written(tmp_path):
    weights = (normal((9, 5)) * 60).astype("int8")
    body = lambda x: relax.Tuple(  # noqa: E731
        [
            op.matmul(x - relax.const(7, "int8"), relax.const(weights), "int32"),
            op.matmul(op.astype(x, "uint8"), relax.const(weights), "int32"),
        ]
    )
    x = np.arange(-128, -101, dtype="int8").reshape(3, 9)
    exact = [one.astype("int32") @ weights for one in (x - np.int8(7), x.view("uint8"))]
    assert_close(
        compiled(module_of(body, ((L, 9), "int8")), tmp_path).run(None, {"x0": x}), exact, 0
    )


@torch.no_grad()
def test_an_exported_decoder(request, tmp_path):
    """Its mask comes from a running sum of bools."""
    if not request.config.getoption("full_grid"):
        pytest.skip("only in the full grid")
    widths = {"hidden_size": 2 * D, "intermediate_size": 80, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=1, num_key_value_heads=1, use_cache=False, **widths
    )
    decoder, ids = transformers.LlamaModel(config).eval(), torch.randint(99, (2, 30))
    sizes = ({1: Dim("tokens", max=99)},)
    program = torch.export.export(decoder, (ids[:, :9].clone(),), dynamic_shapes=sizes)
    model = compiled(tvm_attn.relax.from_exported_program(program), tmp_path)
    assert (len(model.report.fused), model.report.left) == (1, [])
    exact = decoder.double()(ids)[0].float().numpy()
    assert_close(model.run(None, {"input_ids": ids.numpy()}), [exact])


def test_other_functions_are_inlined(tmp_path):
    builder = relax.BlockBuilder()
    x, y = (relax.Var(name, relax.TensorType((3,), "float32")) for name in "xy")
    with builder.function("negate", [y]):
        negate = builder.emit_func_output(op.negative(y))
    with builder.function("main", [x]):
        builder.emit_func_output([relax.Tuple([x, builder.emit(negate(x))])])
    x = normal((3,))
    assert_close(compiled(builder.get(), tmp_path).run(None, {"x": x}), [x, -x], 0)


def test_a_module_keeps_its_cache(tmp_path):
    def body(new, past):
        present = relax.BlockBuilder.current().emit(op.concat([past, new], 1))
        return relax.Tuple([op.sum(present, 1), present])

    module = module_of(body, (B, L, 4), (B, tirx.Var("past", "int64"), 4))
    model, x = compiled(module, tmp_path, keep_cache=True), normal((2, 9, 4))
    cache = model.new_cache()
    for stop in (5, 6, 9):
        results = model.run(None, {"x0": x[:, len(cache) : stop]}, cache=cache)
        assert_close(results, [x[:, :stop].sum(1)])
