"""Operands for the drop-ins, and PyTorch's own result in float64."""

import pytest
import torch
import torch.nn.functional as F

from tvm_attn.torch import scaled_dot_product_attention


class Layer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v):
        return scaled_dot_product_attention(q, k, v, **self.options)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def inputs(q=(2, 4, 9), k=(2, 4, 13), v=None):
    return randn(*q, 32), randn(*k, 32).flip(-1), randn(*(v or k), 32)


def assert_like_pytorch(function, tensors, *more, **options):
    def wide(x):
        return x.double() if type(x) is torch.Tensor and x.is_floating_point() else x

    expected = F.scaled_dot_product_attention(*map(wide, (*tensors, *more)), **options)
    torch.testing.assert_close(function(*tensors, *more, **options), expected.float())


def only_in_the_full_grid(request, is_slow=True):
    if is_slow and not request.config.getoption("full_grid"):
        pytest.skip("traces for seconds; run with --full-grid")
