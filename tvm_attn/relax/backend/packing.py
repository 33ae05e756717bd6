"""Lays out constant weights as a product reads them, while the file is being written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_attn.kernels.model.nodes import TERM_MULTIPLE, WORD_TERMS
from tvm_attn.relax.backend.tensors import Tensor
from tvm_attn.runtime.model.container import Parts

SIGN_BIT = 128


def packed(weights: Tensor, width: int, in_bytes: bool) -> Tensor:
    """Returns `[K,N]` as `[panel, term, column]`, so that a panel is one run of memory.

    `in_bytes`, int8 becomes uint8 that is 128 higher, and four terms of a column make one word.
    """
    array = weights.content
    terms, columns = array.shape
    padded = terms + -terms % TERM_MULTIPLE
    count = -(-columns // width)

    def panels() -> Iterator[np.ndarray]:
        for left in range(0, columns, width):
            part = array[:, left : left + width]
            if in_bytes and part.dtype == np.int8:
                part = part.view(np.uint8) ^ SIGN_BIT
            panel = np.pad(part, ((0, padded - terms), (0, width - part.shape[1])))
            yield panel.reshape(-1, WORD_TERMS, width).swapaxes(1, 2) if in_bytes else panel

    content = Parts(count * padded * width * array.itemsize, panels())
    if in_bytes:
        shape = count, padded // WORD_TERMS, width
        return replace(weights, dtype="int32", shape=shape, content=content)
    return replace(weights, shape=(count, padded, width), content=content)
