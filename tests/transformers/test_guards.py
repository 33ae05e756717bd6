"""Models and keywords that are refused, and the keywords that are applied."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

from tests.transformers import tiny
from tests.transformers.support import SMALL, padded_tokens, untrained

pytestmark = pytest.mark.xdist_group("transformers")
attend = transformers.AttentionInterface()["tvm_attn"]


@pytest.mark.parametrize("name", ["tvm_attn", "tvm_attn_int8"])
@pytest.mark.parametrize(
    "model_type", ["bloom", "deberta-v2", "gpt_neo", "git", "blip", "mamba", "sam_vision_model"]
)
def test_a_model_that_would_call_no_kernel_is_refused(model_type, name):
    kind = tiny.model_classes(model_type)[0]
    config = tiny.tiny_config(kind)
    with torch.device("meta"):
        with pytest.raises(ValueError, match=f"{name}.*{kind.__name__}.*'eager'"):
            kind._from_config(config, attn_implementation=name)
        assert kind._from_config(config, attn_implementation="eager")


@pytest.mark.parametrize("base", [transformers.BloomModel, transformers.GPTNeoModel])
def test_a_subclass_is_refused_too(base):
    class MyConfig(base.config_class):
        model_type = "mine"

    class MyModel(base):
        config_class = MyConfig

    with torch.device("meta"), pytest.raises(ValueError, match="MyModel"):
        MyModel(MyConfig(attn_implementation="tvm_attn"))


def test_a_model_of_ones_own_is_accepted():
    class Layer(torch.nn.Module):
        @torch.enable_grad()
        def forward(self, x):
            from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

            return ALL_ATTENTION_FUNCTIONS["tvm_attn"](self, x, x, x, None)[0]

    class MyModel(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.layer = Layer()
            self.post_init()

    model = MyModel(transformers.PreTrainedConfig(attn_implementation="tvm_attn"))
    torch.testing.assert_close(model.layer(torch.ones(1, 2, 9, 32)), torch.ones(1, 9, 2, 32))


def test_a_saved_model_is_refused_when_it_is_loaded(tmp_path):
    tiny.tiny_model(transformers.DebertaV2Model, "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="DebertaV2Model"):
        AutoModel.from_pretrained(tmp_path, attn_implementation="tvm_attn")


def test_a_finished_model_is_refused_and_stays_as_it_was():
    model = tiny.tiny_model(transformers.MambaModel, "eager")
    with pytest.raises(ValueError, match="MambaModel"):
        model.set_attn_implementation("tvm_attn")
    assert model.config._attn_implementation == "eager"


def test_a_part_may_compute_its_own_attention(caplog):
    with torch.device("meta"):
        model = transformers.SamModel(transformers.SamConfig(attn_implementation="tvm_attn"))
    config = model.config
    assert config.mask_decoder_config._attn_implementation == "tvm_attn"
    assert config.vision_config._attn_implementation == "sdpa"
    assert "SamVisionEncoder computes attention itself" in caplog.text


@pytest.mark.parametrize("value", [torch.ones(1), (torch.ones(1),), {"a": [torch.ones(1)]}])
def test_an_unknown_tensor_is_refused(value):
    ours, eager = untrained(AutoModel, "llama", **SMALL)
    with pytest.raises(ValueError, match=r"key_weights: LlamaAttention.*'eager'"):
        ours(**padded_tokens(), key_weights=value)
    harmless = {"token_type_ids": torch.zeros(3, 21), "image_sizes": torch.ones(2), "flag": True}
    states = (model(**padded_tokens(), **harmless).last_hidden_state for model in (ours, eager))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["indices", "block_indices"])
def test_a_choice_of_keys_is_never_dropped(name):
    with pytest.raises(ValueError, match=name):
        attend(
            torch.nn.Module(), *torch.randn(3, 1, 2, 9, 32), None, **{name: torch.zeros(1, 9, 2)}
        )


def test_block_indices_work_after_a_switch_and_a_copy():
    eager = tiny.tiny_model(transformers.MiniMaxM3VLForCausalLM, "eager")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("tvm_attn")
    logits = (model(**padded_tokens()).logits for model in (copy.deepcopy(ours), eager))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_sinks_for_each_query_learn():
    torch.manual_seed(0)
    inputs = [*torch.randn(3, 2, 2, 9, 32), torch.randn(2, 2, 9, 1)]
    q, k, v, sinks = (x.requires_grad_() for x in inputs)
    shown = torch.ones(9, 9, dtype=torch.bool).tril(-1)  # the first query sees only its sink
    with torch.enable_grad():
        out, weights = attend(
            torch.nn.Module(), q, k, v, shown, sinks=sinks, output_attentions=True
        )
        scores = (q.double() @ k.double().mT / 32**0.5).masked_fill(~shown, -torch.inf)
        expected = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        outputs = out, (expected @ v.double()).transpose(1, 2).float()
        gradients = [torch.autograd.grad(x.square().sum(), inputs) for x in outputs]
    torch.testing.assert_close((outputs[0], weights), (outputs[1], expected.float()))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_layer_from_elsewhere_may_say_that_it_is_causal():
    layer, (q, k, v) = torch.nn.Module(), torch.randn(3, 1, 2, 9, 32)
    for causal in (False, True):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        torch.testing.assert_close(attend(layer, q, k, v, None)[0], expected.transpose(1, 2))
        layer.is_causal = True
    with pytest.raises(ValueError, match="alignment"):
        attend(layer, q[:, :, :3], k, v, None)


def test_a_subclass_equals_eager():
    class MyConfig(transformers.MistralConfig):
        model_type = "mine"

    class MyModel(transformers.MistralForCausalLM):
        config_class = MyConfig

    eager = untrained(AutoModelForCausalLM, "mistral", **SMALL, sliding_window=6)[1]
    ours = MyModel(MyConfig(**SMALL, sliding_window=6, attn_implementation="tvm_attn")).eval()
    ours.load_state_dict(eager.state_dict())
    logits = (model(**padded_tokens()).logits for model in (ours, eager))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
