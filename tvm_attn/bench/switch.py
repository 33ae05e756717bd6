"""Times unedited PyTorch code with the switch off and on: `python -m tvm_attn.bench.switch`."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Iterator

import torch
from torch import nn

from tvm_attn.torch import enable

_ROUNDS = 3
_SECONDS = 0.3  # Each side of a round runs at least this long.
Work = Callable[[], object]


def _encoder(tokens: int, is_training: bool, is_padded: bool = False) -> Work:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 2)
    model.train(is_training)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(1 if is_training else 2, tokens, 512)
    padding = torch.arange(tokens) >= torch.tensor([[tokens], [tokens // 2]]) if is_padded else None

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step if is_training else torch.no_grad()(lambda: model(x, src_key_padding_mask=padding))


def _attention(heads: int, tokens: int, is_training: bool) -> Work:
    tensors = [torch.randn(1, heads, tokens, 64, requires_grad=is_training) for _ in "qkv"]

    def forward() -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(*tensors)  # type: ignore[arg-type]

    return (lambda: torch.autograd.grad(forward(), tensors, tensors[0])) if is_training else forward


def _cases() -> Iterator[tuple[str, Work]]:
    yield "encoder, training step, 1024 tokens", _encoder(1024, True)
    yield "encoder, eval, 1024 tokens", _encoder(1024, False)
    yield "encoder, eval, 1024 and 512 tokens", _encoder(1024, False, is_padded=True)
    yield "encoder, eval, 16 tokens", _encoder(16, False)
    for tokens in (16, 128, 1024):
        yield f"attention, {tokens} tokens", _attention(8, tokens, False)
        yield f"attention and gradients, {tokens} tokens", _attention(8, tokens, True)


def _best(work: Work) -> float:
    repeats = int(_SECONDS / timeit.timeit(work, number=1)) + 1
    return min(timeit.repeat(work, number=1, repeat=repeats))


def main() -> None:
    for name, work in _cases():
        off, on = [], []
        for _ in range(_ROUNDS):
            off.append(_best(work))
            with enable():
                on.append(_best(work))
        times = f"off {min(off) * 1e3:9.3f} ms   on {min(on) * 1e3:9.3f} ms"
        print(f"{name:40} {times}   {min(off) / min(on):.2f}", flush=True)


if __name__ == "__main__":
    main()
