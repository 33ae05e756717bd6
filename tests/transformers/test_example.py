"""The serving loop in `examples/` gives `generate`'s tokens."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.continuous_batching import MODEL, Server, chat_prompts

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("transformers")]
QUESTIONS = [
    "What is the capital of France?",
    "Say yes.",
    "The night train to Vienna was held at the border for two hours. Where was it going?",
    "What is the capital of France?",
]


def test_the_serving_loop_gives_generates_tokens():
    prompts = chat_prompts(AutoTokenizer.from_pretrained(MODEL), QUESTIONS)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0, len(prompt) :]
        for prompt in prompts
    ]
    # Every prompt takes several steps, and later requests wait for pages and reuse them.
    server = Server(pages=7, step_tokens=20)
    server.caches.fill_(torch.nan)
    assert server.generate(prompts, 9) == [tokens.tolist() for tokens in expected]
    unshared = sum(map(len, prompts + expected)) - len(prompts)
    assert server.computed_tokens <= unshared - 3 * 16  # three prompts found their first page
    assert sorted(server.pool.free) == list(range(7))
    with pytest.raises(ValueError, match="more pages"):
        server.generate(prompts, 100)
