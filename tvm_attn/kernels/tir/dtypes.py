"""This file says how each dtype is loaded and stored, which is all that a kernel knows of it."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir.ir import Expr, is_nan, like
from tvm_attn.spec import FLOAT8, HIGHEST_LEVELS, INT4, INT4_GROUPS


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
    groups: int = 1  # A row has so many scales.
    columns: int = 1  # One stored element holds so many.
    unit: float = 1  # `widen` gives multiples of this, and the scales make up for it.

    @property
    def is_integer(self) -> bool:
        """Whether the element's levels can go into an integer product."""
        return False

    @property
    def in_a_tile(self) -> Element:
        """The few-row loop's products read this element."""
        return self

    @property
    def has_nonfinite(self) -> bool:
        return "float" in self.real and not self.is_integer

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


class Float8(Element):
    """This is float8_e4m3fn, carried as bits. It has one NaN and no infinity."""

    @property
    def in_a_tile(self) -> Element:
        return ELEMENTS["float16"]

    def widen(self, stored: Expr) -> Expr:
        return self.in_a_tile.widen(self.as_half(stored))

    def as_half(self, stored: Expr) -> Expr:
        """Moves the bits into a float16, which is right for subnormal numbers too."""
        words = _in_lanes("int16", stored)
        moved = stored.astype(words) << tirx.const(7, "int16").astype(words)
        # The exponent's top bit holds a copy of the sign. Only NaN carries into it, and keeps it.
        carried = moved + tirx.const(0x80, "int16").astype(words)
        bits = moved ^ (carried & tirx.const(0x4000, "int16").astype(words))
        return tirx.reinterpret(_in_lanes("float16", stored), bits)

    def narrow(self, value: Expr) -> Expr:
        """Rounds to nearest even, and saturates."""
        bits = tirx.reinterpret("int32", value)
        magnitude = tirx.min(bits & 0x7FFFFFFF, 0x43E00000)  # These are the bits of 448.
        normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
        # The floats from 2^14 on are as far apart as the subnormal numbers.
        small = tirx.reinterpret("float32", magnitude)
        subnormal = tirx.reinterpret("int32", small + like(value, 2**14)) & 0xFF
        finite = tirx.Select(small < like(value, 2**-6), subnormal, normal)
        unsigned = tirx.Select(is_nan(value), like(bits, 0x7F), finite)
        return (unsigned | ((bits >> 24) & 0x80)).astype("int8")


class Integer(Element):
    @property
    def is_integer(self) -> bool:
        return True


class Int8(Integer):
    def narrow(self, value: Expr) -> Expr:
        """Rounds to the nearest level from -127 to 127, with ties to even. NaN becomes 0."""
        limit = like(value, HIGHEST_LEVELS["int8"])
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
    "int8": Int8("int8", "float32", highest_level=HIGHEST_LEVELS["int8"]),
    FLOAT8: Float8("int8", "float32", highest_level=HIGHEST_LEVELS[FLOAT8], unit=256),
    # `kernels/common/four_bits.py` reads and writes these.
    INT4: Integer("uint8", "float32", groups=INT4_GROUPS, columns=2),
    "uint8": Element("uint8", "int32"),
    "int16": Element("int16", "int32"),
    "int32": Element("int32", "int32"),
    "int64": Element("int64", "int64"),
    "bool": Element("uint8", "uint8"),
}
