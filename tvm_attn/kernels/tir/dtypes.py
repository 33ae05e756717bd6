"""This file says how each dtype is loaded and stored, which is all that a kernel knows of it."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir.ir import Expr, is_nan, like


def _in_lanes(dtype: str, value: Expr) -> str:
    """Returns `dtype`, as a vector type if `value` is a vector."""
    lanes = value.ty.dtype.lanes
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


@dataclass(frozen=True)
class Element:
    """Memory holds an element as `storage`, and arithmetic sees it as `real`."""

    storage: str
    real: str
    # Only a dtype with scales has this. A computed scale maps a row's largest magnitude to it.
    highest_level: float | None = None

    @property
    def has_nonfinite(self) -> bool:
        return "float" in self.real

    def widen(self, stored: Expr) -> Expr:
        """Converts a stored element, or a vector of them, to `real`."""
        return stored.astype(_in_lanes(self.real, stored))

    def narrow(self, value: Expr) -> Expr:
        return value.astype(self.storage)

    def narrow_weight(self, weight: Expr) -> Expr:
        """Narrows a softmax weight. Its NaN may be lost here, since the row's sum keeps it."""
        return self.narrow(weight)


class BFloat16(Element):
    """A bfloat16 is carried as bits, because TVM would turn its tiles into float32 ones."""

    def widen(self, stored: Expr) -> Expr:
        words = stored.astype(_in_lanes("uint32", stored))
        return tirx.reinterpret(_in_lanes("float32", stored), words << 16)

    def narrow(self, value: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", value)
        nearest_even = (bits + like(bits, 0x7FFF) + ((bits >> 16) & like(bits, 1))) >> 16
        return tirx.Select(is_nan(value), like(bits, 0x7FC0), nearest_even).astype("uint16")

    def narrow_weight(self, weight: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", weight)
        return ((bits + like(bits, 0x8000)) >> 16).astype("uint16")


class Int8(Element):
    @property
    def has_nonfinite(self) -> bool:
        return False

    def narrow(self, value: Expr) -> Expr:
        """Rounds to the nearest level from -127 to 127, with ties to even. NaN becomes 0."""
        limit = like(value, 127)
        rounder = like(value, 1.5 * 2**23)
        clamped = tirx.max(tirx.min(value, limit), -limit)
        number = tirx.Select(is_nan(value), like(value, 0), clamped)
        # The sum's low bits are the rounded integer.
        return tirx.reinterpret("int32", number + rounder).astype("int8")


ELEMENTS = {
    "float64": Element("float64", "float64"),
    "float32": Element("float32", "float32"),
    "float16": Element("float16", "float32"),
    "bfloat16": BFloat16("uint16", "float32"),
    "int8": Int8("int8", "float32", highest_level=127),
    "uint8": Element("uint8", "int32"),
    "int16": Element("int16", "int32"),
    "int32": Element("int32", "int32"),
    "int64": Element("int64", "int64"),
    "bool": Element("uint8", "uint8"),
}
