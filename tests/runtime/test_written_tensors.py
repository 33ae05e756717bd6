"""A tensor that a call writes gets the result, or is refused before any write."""

import numpy as np
import pytest
import torch

import tvm_attn
from tests.support import assert_same_bits, normal, operands, rotary_tables


class Producer:
    """A DLPack tensor that hands over its own memory."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class CopiesUnlessForbidden(Producer):
    def __dlpack__(self, copy=None, **options):
        return self.array.__dlpack__(copy=copy is not False, **options)


class CopiesAndSaysSo(Producer):
    def __dlpack__(self, copy=None, **options):
        return self.array.__dlpack__(copy=True, **options)


class CopiesSilently(Producer):
    def __dlpack__(self, **options):
        return self.array.copy().__dlpack__(**options)


class CopiesInTheOldProtocol(Producer):
    def __dlpack__(self, stream=None):
        return self.array.copy().__dlpack__()


class KeepsOneCopy(Producer):
    def __init__(self, array):
        self.array, self.kept = array, array.copy()

    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("it takes a copy")
        return self.kept.__dlpack__(**options)


def write_out(tensor):
    tvm_attn.attention(*operands(H=2, L=8), out=tensor)


def write_cache(tensor):
    _, k, v = operands(S=8)
    tvm_attn.write_cache(k, v, np.zeros_like(k), tensor)


def decode_step(tensor):
    tvm_attn.decode_step(normal((2, 8, 32)), tensor, normal((2, 2, 8, 32)), np.array([3, 5]))


def write_scales(tensor):
    _, k, v = operands(S=8)
    caches = np.zeros((2, *k.shape), np.int8)
    tvm_attn.write_cache(k, v, *caches, k_scale=tensor, v_scale=1.0)


def add_gradient(tensor):
    x, weights = normal((5, 32)), tvm_attn.Projections(*normal((4, 32, 32)))
    buffers = tvm_attn.Projections(None, tensor, None, None)
    tvm_attn.projected_attention_backward(x, x, weights, 1, gradients=buffers)


WRITES = pytest.mark.parametrize(
    ("write", "shape"),
    [
        (write_out, (2, 2, 8, 32)),
        (write_cache, (2, 2, 8, 32)),
        (decode_step, (2, 2, 8, 32)),
        (write_scales, (2, 2, 8)),
        (add_gradient, (32, 32)),
    ],
)


@WRITES
def test_a_producer_that_can_hand_over_its_memory_is_written(write, shape):
    expected = np.ones(shape, "float32")
    write(expected)
    assert (expected != 1).any()
    for kind in (Producer, CopiesUnlessForbidden):
        tensor = kind(np.ones(shape, "float32"))
        write(tensor)
        assert_same_bits(tensor.array, expected)
    field = np.ones(shape, [("tag", "u1"), ("value", "f4")])[
        "value"
    ]  # which the kernel cannot index
    write(field)
    assert_same_bits(field, expected)


COPIERS = [CopiesAndSaysSo, CopiesSilently, CopiesInTheOldProtocol, KeepsOneCopy]


@WRITES
def test_a_producer_that_only_copies_is_refused(write, shape):
    for kind in COPIERS:
        with pytest.raises(ValueError, match="DLPack exports as a copy"):
            write(kind(np.ones(shape, "float32")))


@pytest.mark.parametrize("kind", COPIERS)
def test_a_copy_serves_as_an_input(kind):
    q, k, v = operands()
    assert_same_bits(tvm_attn.attention(q, kind(k), v), tvm_attn.attention(q, k, v))


@pytest.mark.parametrize("name", ["k", "v", "v_cache", "qkv", "qkv_bias", "cos"])
def test_what_needs_a_gradient_stays_out_of_a_cache(name):
    caches = {"k_cache": torch.zeros(2, 2, 8, 32), "v_cache": torch.zeros(2, 2, 8, 32)}
    if name in ("k", "v", "v_cache"):
        write, given = tvm_attn.write_cache, {x: torch.ones(2, 2, 3, 32) for x in "kv"}
    else:
        cos, sin = map(torch.from_numpy, rotary_tables(8, 16))
        write, given = (
            tvm_attn.decode_step,
            {"lengths": torch.tensor([3, 5]), "cos": cos, "sin": sin},
        )
        given |= {"qkv": torch.ones(2, 8, 32), "qkv_bias": torch.ones(8, 32)}
    (given | caches)[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name}: got a tensor that requires grad"):
        write(**given, **caches)
    assert not caches["k_cache"].any()
    with torch.no_grad():
        write(**given, **caches)
    assert caches["k_cache"].any()
