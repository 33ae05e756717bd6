"""Real models, by both routes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.onnx.exports import export_with_cache
from tests.onnx.support import ROUTES, assert_close, prepared, stock
from tvm_attn.bench.models import GENERATOR
from tvm_attn.bench.onnx_models import ENCODER

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("onnx models")]
FEW_LAYERS = 3  # exporting all 30 takes over a minute for each opset, so only the full grid does


@pytest.mark.parametrize("route", ROUTES)
def test_minilm(route, tmp_path):
    path = hf_hub_download(*ENCODER)
    (runner, report), peer = prepared(route, path, tmp_path), stock(path, optimized=True)
    assert (len(report.fused), report.left) == (6, [])
    for lengths in ([1], [7, 3], [128, 1, 90], [512, 300]):
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype("int64")
        ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        assert_close(runner.run(None, feeds), peer.run(None, feeds))
    with pytest.raises(Exception, match=r"embeddings.*(broadcast|513)"):
        runner.run(None, dict.fromkeys(feeds, np.ones((1, 513), "int64")))
    with pytest.raises(Exception, match="word_embeddings/Gather"):
        runner.run(None, feeds | {"input_ids": ids + 30000})


def generate(runner, ids, mask, steps):
    """Greedy, from prompts padded on the left. Gives the tokens and each step's outputs."""
    cache = {
        x.name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), "float32")
        for x in runner.get_inputs()[3:]
    }
    tokens, outputs = [], []
    for _ in range(steps):
        places = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": places, **cache}
        logits, *present = runner.run(None, feeds)
        outputs.append([logits, *present])
        cache, ids = dict(zip(cache, present, strict=True)), logits[:, -1:].argmax(-1)
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        tokens.append(ids)
    return np.concatenate(tokens, 1), outputs


@pytest.mark.sampled(1)
@pytest.mark.parametrize("opset", [18, 23])
def test_smollm2_with_its_cache(opset, request, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(GENERATOR, dtype=torch.float32)
    if not request.config.getoption("full_grid"):
        model.config.num_hidden_layers = FEW_LAYERS
        model.model.layers = model.model.layers[:FEW_LAYERS]
    path = export_with_cache(model, tmp_path / "model.onnx", opset)
    kinds = {x.op_type for x in onnx.load(path, load_external_data=False).graph.node}
    assert ("Attention" if opset == 23 else "Softmax") in kinds
    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR, padding_side="left")
    story = "Once upon a time, in a land far away, there lived a curious fox. "
    batches = [["Hi"], ["The capital of France is", "One, two,"], [story * 9, story, "Why"]]
    prompts = [tokenizer(x, padding=True, return_tensors="np") for x in batches]
    peer = stock(path, optimized=True)
    expected = [generate(peer, x.input_ids, x.attention_mask, 12) for x in prompts]
    for route in ROUTES:
        runner, report = prepared(route, path, tmp_path)
        assert (len(report.fused), report.left) == (model.config.num_hidden_layers, [])
        for prompt, (text, steps) in zip(prompts, expected, strict=True):
            tokens, outputs = generate(runner, prompt.input_ids, prompt.attention_mask, 12)
            assert tokenizer.batch_decode(tokens) == tokenizer.batch_decode(text)
            for got, wanted in zip(outputs, steps, strict=True):
                assert_close(got, wanted, 1e-4)
