"""Makes a function's output, and hands it over as the kind of tensor that the caller gave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm_attn.ops import checks
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import copied, copy_into, has_dense_rows
from tvm_attn.runtime.cuda_tensors import ForeignView
from tvm_attn.runtime.tensors import DLPackView, NumpyView, View

Inputs = Mapping[str, View]


def make_output(
    out: Tensor | None,
    model: View,
    shape: tuple[int, ...],
    dtype: str,
    inputs: Inputs,
    as_one_block: bool = False,
) -> tuple[View, View]:
    """Returns the result and the tensor that the kernel writes, which are mostly the same.

    They differ if the kernel cannot write `out` in place. A new result is of `model`'s kind.
    """
    if out is None:
        result = model.empty(shape, dtype)
        return result, result
    result = checks.out(out, shape, dtype, inputs)
    is_direct = has_dense_rows(result) and result.is_original()
    if as_one_block:
        is_direct = is_direct and result.is_dense()
    if is_direct:
        return result, result
    # On a GPU it is copied back even after a refusal, which has to leave `out` as it was.
    return result, copied(result) if result.device else model.empty(shape, dtype)


def finish(
    out: Tensor | None,
    result: View,
    written: View,
    model: View,
    inputs: Inputs,
    lse: View | None = None,
) -> Any:
    """Returns what the caller gets: the result or `out`, and the lse if there is one."""
    if out is None:
        out = hand_over(result, model, inputs)
    else:
        write_back(result, written)
    return (out, hand_over(lse, model, inputs)) if lse else out


def write_back(original: View, written: View) -> None:
    """Brings what a kernel has written into the caller's tensor, if it wrote a copy."""
    if written is not original or not original.is_original():
        copy_into(original, written)
    original.mark_written()


def hand_over(result: View, model: View, inputs: Inputs) -> Tensor:
    """Returns a result as a tensor of `model`'s library.

    If an input needs a gradient, the result's backward pass raises, and so cannot miss it silently.
    """
    if type(result) is NumpyView:
        return result.tensor
    if isinstance(model, DLPackView | ForeignView):
        return model.export(result)
    if type(result) is View:  # The caller is another operator.
        return result
    tracked = [view.tensor for view in inputs.values() if view.tracks_gradient()]
    if tracked:
        from tvm_attn.runtime.torch_tensors import RefuseGradient

        return RefuseGradient.apply([result.tensor], *tracked)
    return result.tensor
