"""Cuts a large call down to a slice of the same kind, which takes only milliseconds."""

from __future__ import annotations

from collections.abc import Callable

from tvm_attn.runtime.recording import Shape
from tvm_attn.spec import KernelSpec

_PRODUCTS_PER_THREAD = 2**30  # multiply-adds, or about 30 ms
_PRODUCTS_ON_GPU = 2**38
_MOST_ELEMENTS = 2**27
_ROWS_OF_A_READ = 32  # Reading a key from memory takes about as long as this many rows' products.
_ROWS_PER_THREAD = 2048  # With fewer, tasks would be cut below the largest query tiles.
_LONG_WALK = 1024  # So many keys make the start and the end of a task count for little.


def slice_of(shape: Shape, spec: KernelSpec, threads: int) -> Shape:
    """Returns the shape itself if it is small enough.

    What only repeats the work goes first: sequences, KV heads, and all but the last queries.
    """
    most_products = _PRODUCTS_ON_GPU if spec.is_cuda else _PRODUCTS_PER_THREAD * threads
    width = spec.head_dim + spec.value_dim
    group = shape.heads // shape.kv_heads

    def is_small(x: Shape) -> bool:
        rows = max(x.heads * x.queries, _ROWS_OF_A_READ * x.kv_heads)
        elements = x.batch * (x.heads * x.queries + x.kv_heads * x.keys) * width
        return x.batch * rows * x.keys * width <= most_products and elements <= _MOST_ELEMENTS

    def halved(size: int, least: int = 1) -> int:
        return min(size, max(size // 2, least))

    cuts: list[Callable[[Shape], Shape]] = [
        lambda x: x._replace(batch=halved(x.batch)),
        lambda x: x._replace(heads=halved(x.kv_heads) * group, kv_heads=halved(x.kv_heads)),
        lambda x: x._replace(queries=halved(x.queries, -(-_ROWS_PER_THREAD * threads // group))),
        lambda x: x._replace(keys=halved(x.keys, _LONG_WALK)),
        lambda x: x._replace(queries=halved(x.queries)),
        lambda x: x._replace(heads=halved(x.heads)),
    ]
    found = shape
    for cut in cuts:
        while not is_small(found) and cut(found) != found:
            found = cut(found)
    # Nearly all tiles of a long causal call lie before the diagonal, and so do those of its slice.
    return found._replace(causal=shape.causal and found.keys == shape.keys)
