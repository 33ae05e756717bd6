"""How each dtype is loaded and stored."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.tir.ir import Expr, is_nan, like


@dataclass(frozen=True)
class Element:
    """A dtype that memory holds as `storage` and arithmetic sees as `real`."""

    storage: str
    real: str

    @property
    def has_nonfinite(self) -> bool:
        return "float" in self.real and self.storage != "int8"

    def widen(self, stored: Expr) -> Expr:
        return stored.astype(self.real)

    def narrow(self, value: Expr) -> Expr:
        return value.astype(self.storage)

    def narrow_weight(self, weight: Expr) -> Expr:
        """`narrow` for a softmax weight, whose NaN may be lost since the row's sum keeps it."""
        return self.narrow(weight)


class BFloat16(Element):
    """Carried as bits, because TVM would turn bfloat16 tiles into float32 ones."""

    def widen(self, stored: Expr) -> Expr:
        return tirx.reinterpret("float32", stored.astype("uint32") << 16)

    def narrow(self, value: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", value)
        nearest_even = (bits + like(bits, 0x7FFF) + ((bits >> 16) & like(bits, 1))) >> 16
        return tirx.Select(is_nan(value), like(bits, 0x7FC0), nearest_even).astype("uint16")

    def narrow_weight(self, weight: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", weight)
        return ((bits + like(bits, 0x8000)) >> 16).astype("uint16")


class Int8(Element):
    def narrow(self, value: Expr) -> Expr:
        """To the nearest step from -127 to 127, ties to even. NaN becomes 0."""
        limit, rounder = like(value, 127), like(value, 1.5 * 2**23)
        clamped = tirx.max(tirx.min(value, limit), -limit)
        number = tirx.Select(is_nan(value), like(value, 0), clamped)
        # The sum's low bits are the rounded integer.
        return tirx.reinterpret("int32", number + rounder).astype("int8")


ELEMENTS = {
    "float64": Element("float64", "float64"),
    "float32": Element("float32", "float32"),
    "float16": Element("float16", "float32"),
    "bfloat16": BFloat16("uint16", "float32"),
    "int8": Int8("int8", "float32"),
    "uint8": Element("uint8", "int32"),
    "int16": Element("int16", "int32"),
    "int32": Element("int32", "int32"),
    "int64": Element("int64", "int64"),
    "bool": Element("uint8", "uint8"),
}
