"""Every architecture of the installed transformers equals `eager`, or is refused when it is built.

A default run takes those that are known to be unusual and a seeded sample of the others.
"""

import random
import re
from collections.abc import Mapping
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from transformers import CONFIG_MAPPING

from tests.transformers import tiny
from tests.transformers.scenarios import scenarios
from tvm_attn.ops import forward

pytestmark = [pytest.mark.xdist_group("transformers"), pytest.mark.filterwarnings("ignore")]
UNUSUAL = [
    "deepseek_v4",  # concatenates its mask with floats
    "bigbird_pegasus",  # adds its mask to scores of its own
    "minimax_m3_vl_text",  # passes `block_indices`
    "inkling2_text",  # passes a sink for each query
    "gemma4_unified_text",  # slices its queries
    "deepseek_v32",  # passes `indices`
    "nemotron_asr_streaming_encoder",  # reads its mask as bools
    "kosmos_2_5_vision_model",  # looks its attention up as an attribute
    "phi4_multimodal_vision",  # says that it is causal, and is not
]
SAMPLE = 12
# These pass or read a mask of bools, which `eager` gets wrong, and so they are held to `sdpa`.
BROKEN_IN_EAGER = "(mm-)?grounding-dino|nemotron(3_5_asr|_asr_streaming(_encoder)?)"


def pytest_generate_tests(metafunc):
    others = sorted(set(CONFIG_MAPPING.keys()) - set(UNUSUAL))
    if not metafunc.config.getoption("full_grid"):
        others = random.Random(metafunc.config.getoption("grid_seed")).sample(others, SAMPLE)
    metafunc.parametrize("model_type", UNUSUAL + others)


def test_an_architecture_equals_eager_or_is_refused(model_type, monkeypatch, record_property):
    # Some configs would download a backbone's.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    spy = Mock(wraps=forward.attention)
    monkeypatch.setattr(forward, "attention", spy)
    checked = []
    for kind, eager in eager_models(model_type):
        try:
            ours = tiny.tiny_model(kind, "tvm_attn")
        except ValueError as error:
            assert kind.__name__ in str(error) and "attn_implementation='eager'" in str(error)
            assert model_type not in UNUSUAL
            checked.append("refused")
            continue
        spy.reset_mock()
        compared = compare(ours, eager)
        assert spy.called or not compared
        checked += compared
    record_property("checked", checked)
    if not checked:
        give_up(model_type, "`eager` takes none of the inputs")


def eager_models(model_type):
    try:
        kinds = tiny.model_classes(model_type)
        kinds = [kind for kind in kinds if tiny.count_parameters(kind) < tiny.MOST_PARAMETERS]
        models = [(kind, reference_model(kind, model_type)) for kind in kinds]
    except Exception as error:
        give_up(model_type, f"it cannot be made tiny: {error!r:.200}")
    return models or give_up(model_type, "it has no small model of its own")


def reference_model(kind, model_type):
    if not re.fullmatch(BROKEN_IN_EAGER, model_type):
        return tiny.tiny_model(kind, "eager")
    return tiny.tiny_model(kind, "sdpa" if kind._supports_sdpa else None)


def give_up(model_type, reason):
    (pytest.fail if model_type in UNUSUAL else pytest.skip)(f"{model_type}: {reason}")


def compare(ours, eager):
    """The names of the scenarios that `eager` can run. In each, `ours` gives the same tensors."""
    compared = []
    for name, run in scenarios(eager).items():
        try:
            torch.manual_seed(0)
            expected = tensors_in(run(eager))
        except Exception:
            continue
        torch.manual_seed(0)
        for one, other in zip(tensors_in(run(ours)), expected, strict=True):
            assert_close(one, other, name)
        compared.append(name)
    return compared


def tensors_in(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.numel() else []
    if isinstance(output, Mapping):
        # Some models always return their probabilities, which only `eager` has at hand.
        output = [value for name, value in output.items() if "attentions" not in name]
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in tensors_in(item)]
    return []


def assert_close(ours, eager, scenario):
    ordinary = eager.double().nan_to_num(0, 0, 0).abs()
    largest = ordinary.where(ordinary < 1e6, 0).max().item()  # masked logits are huge
    bounds = {"atol": 5e-4 * largest, "rtol": 1e-5} if eager.is_floating_point() else {}
    torch.testing.assert_close(
        ours, eager, **bounds, equal_nan=True, msg=lambda text: f"{scenario}: {text}"
    )
