"""Checks of tensors. Each error names the argument, what came and what was expected."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tvm_attn.ops.memory import copied, device_of, require_device
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.tensors import Ints, View, describe, overlap, overlaps_itself
from tvm_attn.runtime.tensors import Tensor as Tensor
from tvm_attn.spec import FLOAT_DTYPES, INDICES, INTEGER_CACHES, MAX_HEAD_DIM, SCALED_DTYPES

Window = tuple[int | None, int | None]

NEEDS_GRADIENT = (
    "got a tensor that requires grad, but no gradient passes through a cache; expected a detached "
    "one, or torch.no_grad()"
)
_MASKS = ("bool", *FLOAT_DTYPES)


def operands(
    q: Tensor, k: Tensor, v: Tensor, axes: str, dtypes: Sequence[str]
) -> tuple[View, View, View]:
    """Returns views of q, k and v, which share one of `dtypes` and have the axes in `axes`."""
    views = query, key, value = describe("q", q), describe("k", k), describe("v", v)
    if query.dtype not in dtypes:
        tensor("q", query, dtypes)  # This raises.
    for name, view in (("q", query), ("k", key), ("v", value)):
        if view.dtype != query.dtype:
            raise TypeError(f"{name}: got dtype {view.dtype}, expected q's {query.dtype}")
        if len(view.shape) != len(axes):
            expected = f"{len(axes)} axes, [{', '.join(axes.upper())}]"
            raise ValueError(f"{name}: got shape {tuple(view.shape)}, expected {expected}")
        if not 1 <= view.shape[-1] <= MAX_HEAD_DIM:
            head_size(name, view)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"k: got head size {key.shape[-1]}, expected q's {query.shape[-1]}")
    return views


def tensor(
    name: str, value: Tensor, dtypes: Sequence[str], axes: str = "", *sizes: int | None
) -> View:
    """Returns the view of a tensor that has one of `dtypes`.

    If `axes` names its axes, it must have these `sizes` too, where None allows any size.
    """
    view = describe(name, value)
    if view.dtype not in dtypes:
        *others, last = dtypes
        expected = f"{', '.join(others)} or {last}" if others else last
        raise TypeError(f"{name}: got dtype {view.dtype}, expected {expected}")
    if axes and view.shape != sizes and not _fits(view.shape, sizes):
        known = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name}: got shape {view.shape}, expected {axes} = ({known})")
    return view


@functools.lru_cache
def _fits(shape: Ints, sizes: tuple[int | None, ...]) -> bool:
    return len(shape) == len(sizes) and all(
        b in (a, None) for a, b in zip(shape, sizes, strict=True)
    )


def head_size(name: str, view: View) -> int:
    if not 1 <= view.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name}: got head size {view.shape[-1]}, expected 1 to {MAX_HEAD_DIM}")
    return view.shape[-1]


def is_scale(values: np.ndarray) -> np.ndarray:
    """Returns which values are finite and above 0 in float32."""
    with np.errstate(all="ignore"):
        narrowed = values.astype(np.float32, copy=False)
    return (narrowed > 0) & (narrowed < np.inf)


def has_scales(name: str, scale: object, dtype: str) -> bool:
    """Whether a cache comes with scales. Integers need them, and float8 may do without."""
    if dtype not in SCALED_DTYPES and scale is not None:
        raise ValueError(f"{name}: got a scale, expected None with a {dtype} cache")
    if dtype in INTEGER_CACHES and scale is None:
        raise ValueError(f"{name}: got None, expected a scale with an {dtype} cache")
    return scale is not None


def no_gradient(name: str, view: View) -> None:
    """Refuses a tracked tensor, since autograd takes what is read from a cache for a constant."""
    if view.tracks_gradient():
        raise ValueError(f"{name}: {NEEDS_GRADIENT}")


def can_read(view: View) -> bool:
    """Whether the values can be read here, without a wait that the caller did not ask for."""
    return not view.device or view.device.waits


def scale_values(name: str, view: View) -> None:
    if not can_read(view):
        return
    values = view.numpy()
    if len(bad := values[~is_scale(values)]):
        raise ValueError(f"{name}: got {bad[0]}, expected finite scales above 0")


def counts(name: str, view: View) -> None:
    values = view.numpy().astype(np.int64)
    if len(bad := values[(values < 0) | (values > UNBOUNDED)]):
        raise ValueError(f"{name}: got {bad[0]}, expected counts of 0 or more")


def kv_heads(name: str, count: int, heads: int) -> None:
    if heads % count if count else heads:
        raise ValueError(f"{name}: got {count} heads, expected a divisor of q's {heads} heads")


def head_groups(heads: int, k_heads: int, v_heads: int, k_tokens: int, v_tokens: int) -> None:
    kv_heads("k", k_heads, heads)
    if v_heads != k_heads:
        raise ValueError(f"v: got {v_heads} heads, expected k's {k_heads}")
    if v_tokens != k_tokens:
        raise ValueError(f"v: got {v_tokens} tokens, expected k's {k_tokens}")


def batch(name: str, view: View, size: int) -> None:
    if view.shape[0] not in (1, size):
        raise ValueError(f"{name}: got a batch of {view.shape[0]}, expected q's {size} or 1")


def mask(value: Tensor, rows: Ints, keys: int | None) -> tuple[View, Ints]:
    """Returns the mask's view and its broadcast strides. If `keys` is None, any count will do."""
    view = tensor("mask", value, _MASKS)
    scores = (*rows, (1, *view.shape)[-1] if keys is None else keys)
    return view, broadcast("mask", view.shape, view.strides, scores, "[B, H, L, S]")


@functools.lru_cache
def broadcast(name: str, shape: Ints, strides: Ints, full: Ints, axes: str) -> Ints:
    """Returns the strides that a tensor has once it is broadcast to `full`."""
    result = [0] * len(full)
    for axis, size in enumerate(shape, -len(shape)):
        if axis < -len(full) or size not in (1, full[axis]):
            expected = f"one that broadcasts to {axes} = {tuple(full)}"
            raise ValueError(f"{name}: got shape {tuple(shape)}, expected {expected}")
        if size > 1:
            result[axis] = strides[axis]
    return tuple(result)


def sinks(value: Tensor, heads: int) -> tuple[View, View]:
    """Returns the sinks' view, and the dense float64 copy that the kernel reads."""
    view = tensor("sinks", value, FLOAT_DTYPES, "[H]", heads)
    return view, copied(view, "float64")


def offsets(name: str, value: Tensor) -> View:
    view = tensor(name, value, INDICES)
    if len(view.shape) != 1 or view.shape[0] < 1:
        raise ValueError(f"{name}: got shape {tuple(view.shape)}, expected [sequences + 1]")
    return view


def offset_values(name: str, view: View, tokens: int) -> None:
    """Says what is wrong with these offsets. A kernel makes the same check, but faster."""
    values = view.numpy()
    if values[0] != 0:
        raise ValueError(f"{name}: got a first offset of {values[0]}, expected 0 for sequence 0")
    if len(falls := np.flatnonzero(values[1:] < values[:-1])):
        b = falls[0]
        fall = f"{values[b]} then {values[b + 1]} at index {b + 1}, where sequence {b} ends"
        raise ValueError(f"{name}: got {fall}, expected offsets that never fall")
    if values[-1] != tokens:
        where = f", where sequence {len(values) - 2} ends" if len(values) > 1 else ""
        raise ValueError(
            f"{name}: got a last offset of {values[-1]}, expected the {tokens} tokens{where}"
        )


def out(tensor: Tensor, shape: Ints, dtype: str, inputs: Mapping[str, View]) -> View:
    """Returns the view of the caller's `out`, which has to suit the result and overlap no input."""
    view = describe("out", tensor)
    if view.dtype != dtype:
        raise TypeError(f"out: got dtype {view.dtype}, expected {dtype}")
    if tuple(view.shape) != shape:
        raise ValueError(f"out: got shape {tuple(view.shape)}, expected {shape}")
    require_device("out", view, next(iter(inputs)), device_of(inputs))
    writable("out", view, inputs)
    for other in (view, *inputs.values()):
        if other.tracks_gradient():
            raise ValueError("out: got a tensor beside one that requires grad, expected None then")
    return view


def writable(name: str, view: View, inputs: Mapping[str, View], is_scale: bool = False) -> None:
    """Raises unless a kernel can write the tensor without changing any other input.

    A cache's scales may be expanded over its heads, which then share each scale. Those of a 4-bit
    cache, which have four axes, may not.
    """
    shape = view.shape
    if is_scale and len(shape) in (2, 3) and not view.strides[-2]:
        shape = (*shape[:-2], 1, shape[-1])
    if view.is_exported_copy():
        raise ValueError(f"{name}: got a tensor that DLPack exports as a copy, expected its memory")
    if not view.is_writable():
        raise ValueError(f"{name}: got a read-only tensor, expected a writable one")
    if overlaps_itself(shape, view.strides):
        raise ValueError(f"{name}: got a tensor whose elements overlap, expected distinct ones")
    for other_name, other in inputs.items():
        if other is not view and overlap(view, other):
            raise ValueError(
                f"{name}: got a tensor that overlaps {other_name}, expected separate memory"
            )
