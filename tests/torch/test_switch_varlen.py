"""PyTorch's `varlen_attn` on the CPU, against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out

from tests.torch.support import inputs
from tvm_attn.torch import enable

STARTS_Q, STARTS_K = (torch.tensor(x, dtype=torch.int32) for x in ([0, 3, 3, 20], [0, 8, 16, 32]))
WINDOWS = [(-1, -1), (-1, 0), (4, 2)]


def operands():
    return [x.requires_grad_() for x in inputs((20, 4), (32, 2))]


def definition(q, k, v, window, used=(8, 8, 16)):
    """A sequence's queries are its last tokens."""
    left, right = (side % 1000 for side in window)
    results = []
    spans = zip(itertools.pairwise(STARTS_Q.tolist()), STARTS_K.tolist(), used, strict=False)
    for (first, stop), start, keys in spans:
        ahead = torch.arange(keys) - torch.arange(keys - stop + first, keys)[:, None]
        parts = q[first:stop], k[start : start + keys], v[start : start + keys]
        by_head = (x.double().transpose(0, 1) for x in parts)
        shown = (-left <= ahead) & (ahead <= right)
        results.append(F.scaled_dot_product_attention(*by_head, shown, enable_gqa=True))
    return torch.cat(results, 1).transpose(0, 1).float()


@pytest.mark.parametrize(
    ("window", "is_compiled"), [*((x, False) for x in WINDOWS), ((4, 2), True)]
)
def test_forward_and_backward(window, is_compiled):
    run = torch.compile(varlen_attn, backend="aot_eager") if is_compiled else varlen_attn
    tensors, options = operands(), {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    with enable() as switch:
        out, lse = run(*tensors, STARTS_Q, STARTS_K, 17, 16, window_size=window, **options)
        found = out, torch.autograd.grad(out.square().sum(), tensors)
    exact = definition(*tensors, window)
    expected = exact, torch.autograd.grad(exact.square().sum(), tensors)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4)
    assert (switch.calls, lse.shape) == (2, (4, 20))


@pytest.mark.parametrize("window", WINDOWS)
@torch.no_grad()
def test_partly_used_keys_and_pages(window):
    q, k, v = operands()
    used = torch.tensor([5, 1, 13], dtype=torch.int32)
    options = {"window_size": window, "enable_gqa": True, "seqused_k": used}
    pages = [x.view(4, 8, 2, 32).flip(0) for x in (k, v)]
    table = torch.tensor([[3, 0], [2, 0], [1, 0]], dtype=torch.int32)
    out = torch.empty_like(q)
    with enable():
        packed = varlen_attn(q, k, v, STARTS_Q, STARTS_K, 17, 16, **options)
        varlen_attn_out(out, q, *pages, STARTS_Q, None, 17, 16, block_table=table, **options)
    expected = definition(q, k, v, window, used.tolist())
    torch.testing.assert_close((packed, out), (expected, expected))


@torch.no_grad()
def test_bad_arguments_are_refused_and_the_kernel_goes_with_the_switch():
    arguments = *operands(), STARTS_Q, STARTS_K, 17, 16
    with enable():
        with pytest.raises(ValueError, match="seqused_k: expected at most"):
            varlen_attn(*arguments, enable_gqa=True, seqused_k=torch.tensor([9, 1, 1]))
        with pytest.raises(NotImplementedError, match="dropout_p"):
            torch.ops.aten._flash_attention_forward(*arguments, 0.5, False, False)
    with pytest.raises(NotImplementedError, match="CPU"):
        varlen_attn(*arguments, enable_gqa=True)
