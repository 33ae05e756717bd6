"""A serving loop for SmolLM2, with continuous batching, chunked prefill and prefix caching.

Every step packs the next tokens of all running requests into one row. In each layer, one
`write_cache` stores their keys and one `paged_attention` serves them all.

    python examples/continuous_batching.py
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import tvm_attn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16


@dataclass
class Request:
    tokens: list[int]  # the prompt, then the answer so far
    limit: int  # the request ends when it has this many tokens
    cached: int = 0  # how many of the tokens have their keys in the cache
    pages: list[int] = field(default_factory=list)


class Pool:
    """Hands out pages, and remembers each full one by all the tokens up to its end."""

    def __init__(self, pages: int) -> None:
        self.free = list(range(pages))  # the least recently used come first
        self.users: Counter[int] = Counter()
        self.by_prefix: dict[tuple[int, ...], int] = {}

    def admit(self, request: Request) -> bool:
        """Gives the request every page that it will need, if there are enough."""
        shared = []
        # The last token is always computed, because its logits choose the next one.
        for end in range(PAGE_SIZE, len(request.tokens), PAGE_SIZE):
            if (page := self.by_prefix.get(tuple(request.tokens[:end]))) is None:
                break
            shared.append(page)
        needed = -(-request.limit // PAGE_SIZE) - len(shared)
        fresh = [page for page in self.free if page not in shared][:needed]
        if len(fresh) < needed:
            return False
        request.pages, request.cached = shared + fresh, len(shared) * PAGE_SIZE
        self.by_prefix = {key: page for key, page in self.by_prefix.items() if page not in fresh}
        self.free = [page for page in self.free if page not in request.pages]
        self.users.update(request.pages)
        return True

    def remember(self, request: Request, start: int) -> None:
        """Records the pages that the tokens from `start` on have filled."""
        for n in range(start // PAGE_SIZE, request.cached // PAGE_SIZE):
            prefix = tuple(request.tokens[: (n + 1) * PAGE_SIZE])
            self.by_prefix.setdefault(prefix, request.pages[n])

    def release(self, request: Request) -> None:
        self.users.subtract(request.pages)
        self.free += [page for page in reversed(request.pages) if not self.users[page]]


def attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, step: dict[str, Tensor], **_: Any
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with `[1,H,T,D]` tensors."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    caches = step["caches"][layer.layer_idx]
    tvm_attn.write_cache(k, v, *caches, slots=step["slots"])
    out = tvm_attn.paged_attention(q, *caches, step["offsets"], step["lengths"], step["table"])
    return out[None], None


AttentionInterface.register("paged_example", attend)


class Server:
    def __init__(self, pages: int = 256, step_tokens: int = 256) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation="paged_example"
        )
        config = self.model.config
        page = (config.num_key_value_heads, PAGE_SIZE, config.head_dim)
        self.caches = torch.empty(config.num_hidden_layers, 2, pages, *page)
        self.pool = Pool(pages)
        self.step_tokens = step_tokens
        self.computed_tokens = 0

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        """The greedy answer to each prompt."""
        if max_new_tokens < 1 or not all(prompts):
            raise ValueError("expected prompts that are not empty, and at least one new token")
        requests = [Request(list(prompt), len(prompt) + max_new_tokens) for prompt in prompts]
        if any(request.limit > len(self.pool.free) * PAGE_SIZE for request in requests):
            raise ValueError("a request needs more pages than the cache has")
        waiting, running = list(requests), list[Request]()
        while waiting or running:
            # A request starts once a step has room for it, and so finds the pages of earlier ones.
            backlog = sum(len(request.tokens) - request.cached for request in running)
            while waiting and backlog < self.step_tokens and self.pool.admit(waiting[0]):
                running.append(waiting.pop(0))
                backlog += len(running[-1].tokens) - running[-1].cached
            for request in self.step(running):
                running = [other for other in running if other is not request]
                self.pool.release(request)
        return [x.tokens[len(prompt) :] for x, prompt in zip(requests, prompts, strict=True)]

    @torch.no_grad()
    def step(self, running: list[Request]) -> list[Request]:
        """Runs the model once, and returns the requests that have ended."""
        tokens, positions, slots, offsets, lengths = [], [], [], [0], []
        for request in running:  # the oldest come first, so a long prompt never holds up a decode
            end = min(len(request.tokens), request.cached + self.step_tokens - len(tokens))
            chunk = range(request.cached, end)
            tokens += [request.tokens[n] for n in chunk]
            positions += chunk
            slots += [request.pages[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE for n in chunk]
            offsets.append(len(tokens))
            lengths.append(end)
        tables = [torch.tensor(request.pages) for request in running]
        step = {
            "caches": self.caches,
            "slots": torch.tensor(slots),
            "offsets": torch.tensor(offsets),
            "lengths": torch.tensor(lengths),
            "table": torch.nn.utils.rnn.pad_sequence(tables, batch_first=True),
        }
        logits = self.model(
            torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=step["offsets"][1:] - 1,
            use_cache=False,
            step=step,
        ).logits[0]
        self.computed_tokens += len(tokens)

        ended = []
        for request, end, token in zip(running, lengths, logits.argmax(-1).tolist(), strict=True):
            start, request.cached = request.cached, end
            self.pool.remember(request, start)
            if end == len(request.tokens):
                request.tokens.append(token)
                if end + 1 == request.limit or token == self.model.config.eos_token_id:
                    ended.append(request)
        return ended


def chat_prompts(tokenizer: Any, questions: list[str]) -> list[list[int]]:
    """The chat template starts each prompt with the same system message."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def main() -> None:
    tokenizer, server = AutoTokenizer.from_pretrained(MODEL), Server(step_tokens=32)
    questions = ["What is the capital of France?", "Name a sea animal.", "Why is the sky blue?"]
    answers = server.generate(chat_prompts(tokenizer, questions), max_new_tokens=32)
    for question, answer in zip(questions, answers, strict=True):
        print(question, tokenizer.decode(answer, skip_special_tokens=True), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
