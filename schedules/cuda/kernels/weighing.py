"""The middle of a forward step: all that lies between a tile's q.k and its p.v."""

from __future__ import annotations

from collections.abc import Callable

from tvm_attn.kernels.tir.ir import Expr, assign
from tvm_attn.schedules.cuda.kernels.fragments import Fragment
from tvm_attn.schedules.cuda.kernels.lazy_softmax import LazySoftmax
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Softmax


def weigh(
    own: OwnRows,
    sums: Softmax,
    x: Fragment,
    origin: Expr,
    with_logits: Callable[[], None] = lambda: None,
) -> None:
    """Turns the products of one tile into its weights, in place.

    `with_logits` runs in between, while a hidden pair can be told by its -inf.
    """
    pairs = own.rows.pairs
    at = own.at(origin)
    is_cut = own.rows.is_cut(origin, 4 * x.columns)
    if isinstance(sums, LazySoftmax) and sums.takes_products:
        sums.scale_if_odd(x)
        pairs.modify(x, at, is_cut)
    else:
        pairs.make_logits(x, at, is_cut)
    with_logits()
    sums.weigh(x)
    # Dropout comes after the row's sum, which counts the dropped keys too.
    if pairs.context.spec.dropout:
        with x.each() as place:
            assign(x[place], x[place] * pairs.kept(at.pair(*place)))
