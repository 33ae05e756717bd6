"""A mask means what `eager`'s does, and reaches the kernels without an L by S tensor."""

import copy
from unittest.mock import Mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel, AutoModelForCausalLM, masking_utils

from tests.transformers.support import SMALL, padded_tokens, untrained
from tvm_attn.ops import forward
from tvm_attn.transformers.masks import make_mask
from tvm_attn.transformers.visibility import Visibility

pytestmark = pytest.mark.xdist_group("transformers")
attend = transformers.AttentionInterface()["tvm_attn"]
PACKED = {
    "input_ids": padded_tokens()["input_ids"][:2],
    "position_ids": torch.tensor([[*range(9), *range(12)], [*range(3, 23), 0]]),
    "use_cache": False,
}


@st.composite
def requests(draw):
    """Arguments for a mask function, as the caches and `create_causal_mask` make them."""
    size, queries = draw(st.integers(1, 6)), draw(st.integers(1, 9))
    function = draw(
        st.sampled_from(
            [
                masking_utils.causal_mask_function,
                masking_utils.bidirectional_mask_function,
                masking_utils.sliding_window_causal_mask_function(size),
                masking_utils.sliding_window_bidirectional_mask_function(size),
                masking_utils.chunked_causal_mask_function(size, torch.tensor([0, 1])),
            ]
        )
    )
    random = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    request = {"batch_size": 2, "q_length": queries, "kv_length": queries}
    if draw(st.integers(0, 3)) == 0:
        positions = torch.arange(queries) % torch.randint(1, 7, (2, 1), generator=random)
        sequences = (positions == 0).cumsum(1)
        function = masking_utils.and_masks(
            masking_utils.remap_positions_for_packed_sequence(function, positions),
            masking_utils.packed_sequence_mask_function(sequences),
        )
    else:
        request |= {name: draw(st.integers(0, 6)) for name in ("q_offset", "kv_offset")}
        request["kv_length"] = draw(st.integers(1, 16))
        if draw(st.booleans()):
            request["attention_mask"] = torch.rand(2, 14, generator=random) < 0.6
    return request | {"mask_function": function, "allow_is_causal_skip": False}


def assert_attends_as_eager(mask, floats):
    random = torch.Generator().manual_seed(0)
    q = torch.randn(2, 4, floats.shape[2], 32, generator=random)
    k, v = torch.randn(2, 2, 2, floats.shape[3], 32, generator=random)
    out, weights = attend(torch.nn.Module(), q, k, v, mask, output_attentions=True)
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    expected = (q.double() @ k.mT / 32**0.5 + floats).softmax(-1)
    torch.testing.assert_close(out, (expected @ v).transpose(1, 2).float())
    torch.testing.assert_close(weights, expected.float())


@settings(max_examples=300)
@given(requests(), st.integers(0, 8), st.integers(1, 16))
def test_a_mask_and_its_slices_mean_what_eagers_do(request, first_query, keys):
    mask, floats = make_mask(**request), masking_utils.eager_mask(**request)
    assert_attends_as_eager(mask, floats)
    index = slice(None), slice(None), slice(first_query % floats.shape[2], None), slice(-keys, None)
    assert_attends_as_eager(mask[index], floats[index])
    assert torch.equal(mask[index], floats[index]) and torch.equal(mask, floats)


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: mask.__setitem__((..., 0, slice(None)), 0),
        lambda mask: mask[:, :, :4, :].zero_(),
        lambda mask: mask.data.mul_(0),
        lambda mask: torch.zeros(2, 1, 9, 9, out=mask),
        lambda mask: mask.to("cpu").numpy().fill(0),
    ],
)
def test_a_model_may_change_its_mask_in_place(change):
    request = {"batch_size": 2, "q_length": 9, "kv_length": 9}
    mask, floats = make_mask(**request), masking_utils.eager_mask(**request)
    part = mask[:, :, :5, :]
    change(mask)
    change(floats)
    assert_attends_as_eager(mask, floats)
    assert_attends_as_eager(part, floats[:, :, :5])
    assert_attends_as_eager(copy.deepcopy(mask), floats)


def calls_of(function, models, inputs, monkeypatch):
    """The calls of a kernel in a forward pass that equals `eager`, and makes no L by S mask."""
    spy = Mock(wraps=getattr(forward, function))
    monkeypatch.setattr(forward, function, spy)
    monkeypatch.setattr(Visibility, "pairs", None)
    ours, eager = (model(**inputs).last_hidden_state for model in models)
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)
    return spy.call_args_list


def test_a_window_and_padding_reach_the_kernel_apart(monkeypatch):
    models = untrained(AutoModel, "mistral", **SMALL, sliding_window=6)
    options = calls_of("attention", models, padded_tokens(), monkeypatch)[0].kwargs
    assert (options["causal"], options["window"]) == (True, (5, None))
    assert options["mask"].shape == (3, 1, 1, 21)


def test_an_encoders_window_reaches_the_kernel(monkeypatch):
    settings = SMALL | {"num_attention_heads": 2, "local_attention": 8}
    models = untrained(AutoModel, "modernbert", **settings)
    calls = calls_of("attention", models, padded_tokens(), monkeypatch)
    assert [call.kwargs["window"] for call in calls] == [None, (4, 4)]


def test_packed_sequences_reach_the_kernel_as_offsets(monkeypatch):
    models = untrained(AutoModel, "mistral", **SMALL, sliding_window=6)
    call = calls_of("varlen_attention", models, PACKED, monkeypatch)[0]
    assert call.args[3].tolist() == [0, 9, 21, 41, 42] and call.kwargs["window"] == (5, None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_gradients_under_checkpointing(packed, reentrant):
    inputs, gradients = PACKED if packed else padded_tokens(), []
    for model in untrained(AutoModel, "mistral", **SMALL, sliding_window=6):
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
        with torch.enable_grad():
            model(**inputs).last_hidden_state[:, 19:, 0].sum().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


def test_a_compiled_model_has_no_graph_break_and_no_l_by_s_mask():
    ours, eager = untrained(AutoModelForCausalLM, "llama", **SMALL)
    masks = []

    def backend(graph, _):
        calls = [node for node in graph.graph.nodes if "tvm_attn" in str(node.target)]
        masks.append(calls[0].args[3].meta["example_value"].shape[2])
        return graph

    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for length in (21, 20):
        inputs = {name: x[:, :length].clone() for name, x in padded_tokens().items()}
        logits = (model(**inputs).logits for model in (compiled, eager))
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert masks == [1]


def test_a_mask_may_enter_a_compiled_layer():
    ours, eager = untrained(AutoModel, "mistral", **SMALL, sliding_window=6)
    ours.layers[0].self_attn.compile(backend="aot_eager", fullgraph=True)
    states = (model(**padded_tokens()).last_hidden_state for model in (ours, eager))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


def test_an_exported_model_keeps_its_mask():
    ours, eager = untrained(AutoModel, "mistral", **SMALL, sliding_window=6, use_cache=False)
    inputs = padded_tokens()
    unpadded = inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"])}
    exported = torch.export.export(ours, (), unpadded).module()
    states = (model(**inputs).last_hidden_state for model in (exported, eager))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)
