"""Tensor subclasses whose memory is not what they stand for."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import tvm_attn
from tests.torch.support import inputs, randn
from tvm_attn.torch import scaled_dot_product_attention as sdpa


def doubled(tensor):
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return 2 * tensor.as_subclass(torch.Tensor)


class Plain(torch.Tensor):
    pass


class DoubledByFunction(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        arguments, options = tree_map_only(cls, doubled, (arguments, options or {}))
        return function(*arguments, **options)


class DoubledByDispatch(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        arguments, options = tree_map_only(cls, doubled, (arguments, options or {}))
        return function(*arguments, **options)


class Watcher(torch.Tensor):
    """It only looks on, as a subclass that logs calls does."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return super().__torch_function__(function, types, arguments, options)


def standing_for(tensor, kind):
    return torch.Tensor._make_subclass(kind, tensor / 2 if "Doubled" in kind.__name__ else tensor)


@pytest.mark.parametrize("kind", [Plain, Watcher, DoubledByFunction, DoubledByDispatch])
@pytest.mark.parametrize("place", range(4), ids=["q", "k", "v", "mask"])
def test_a_subclass_in_any_place_means_its_values(kind, place):
    tensors = [*inputs(), randn(9, 13)]
    expected = F.scaled_dot_product_attention(*tensors)
    tensors[place] = standing_for(tensors[place], kind)
    for out in (sdpa(*tensors), tvm_attn.attention(*tensors[:3], mask=tensors[3])):
        torch.testing.assert_close(out.as_subclass(torch.Tensor), expected)


def test_a_subclass_may_redefine_attention_itself():
    class Causal(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            if function is F.scaled_dot_product_attention:
                arguments = (*arguments[:5], True)
            return super().__torch_function__(function, types, arguments, options)

    q, k, v = inputs()
    out = sdpa(q, k.as_subclass(Causal), v).as_subclass(torch.Tensor)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_a_call_that_is_no_operator_reads_the_values_or_refuses():
    q, k, v = inputs()
    out = torch.empty_like(q)
    tvm_attn.attention(q, standing_for(k, DoubledByFunction), v, out=standing_for(out, Watcher))
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v))
    with pytest.raises(TypeError, match="v: got a DoubledByDispatch, whose __torch_dispatch__"):
        tvm_attn.attention(q, k, standing_for(v, DoubledByDispatch), out=out)
    with pytest.raises(ValueError, match="out: got a read-only tensor"):
        tvm_attn.attention(q, k, v, out=standing_for(out, DoubledByFunction))
