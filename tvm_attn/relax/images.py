"""Converters for PyTorch's resizing and pooling, where TVM's would give other values."""

from __future__ import annotations

from torch.fx import Node
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.resize import Resampling, resized
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, constant, shape_of
from tvm_attn.relax.promotion import Converter

_CUBIC_A = -0.75


def _stock(node: Node, importer: ExportedProgramImporter) -> Value:
    return importer.create_convert_map()[getattr(node.target, "__name__", "")](node)


def _builder(importer: ExportedProgramImporter) -> Builder:
    b = Builder()
    b.blocks, b.emit = importer.block_builder, importer.block_builder.emit
    return b


def _nearest(node: Node, importer: ExportedProgramImporter) -> Value:
    """PyTorch rounds down from a pixel's corner, and TVM to the nearest from its centre."""
    b, (x, counts, scales) = _builder(importer), importer.retrieve_args(node)
    for n, size in enumerate(shape_of(x)[2:]):
        count = sizes.simplify(counts[n]) if counts else _scaled(node, size, scales[n])
        old, new = (b.astype(b.size_tensor(one), "float32") for one in (size, count))
        # PyTorch ignores the given scale where an axis stays as long, or doubles.
        by_sizes = counts or sizes.same(count, size) or sizes.same(count, 2 * size)
        step = b.apply("divide", old, new) if by_sizes else constant(1 / scales[n], "float32")
        places = b.astype(b.apply("multiply", b.astype(b.arange(count), "float32"), step), "int64")
        x = b.take(x, b.apply("minimum", places, b.size_tensor(size - 1)), n + 2)
    return x


def _interpolated(node: Node, importer: ExportedProgramImporter) -> Value:
    """PyTorch steps by the given scale, and TVM by the ratio of the sizes after rounding."""
    x, counts, aligns_corners, scales = importer.retrieve_args(node)
    if counts or aligns_corners:
        return _stock(node, importer)
    mode = "cubic" if "cubic" in str(node.target) else "linear"
    b, how = _builder(importer), Resampling(mode, "half_pixel", "", _CUBIC_A, False)
    for n, size in enumerate(shape_of(x)[2:]):
        count = _scaled(node, size, scales[n])
        if mode == "cubic" or not sizes.same(size, count):  # PyTorch copies such an axis.
            x = resized(b, x, n + 2, count, how, scales[n])
    return x


def _scaled(node: Node, size: sizes.Size, scale: float) -> sizes.Size:
    if isinstance(size, int):
        return int(size * scale)
    if scale != int(scale):
        raise ValueError(f"{node.name}: got scale_factor={scale} on a dynamic size; pass size")
    return sizes.simplify(size * int(scale))


def _antialiased(node: Node, importer: ExportedProgramImporter) -> Value:
    """TVM leaves the filter out, which changes nothing only where no axis shrinks."""
    x, counts, *_ = importer.retrieve_args(node)
    pairs = zip(shape_of(x)[2:], map(sizes.simplify, counts or ()), strict=False)
    if not counts or not all(sizes.at_most(size, count) for size, count in pairs):
        raise ValueError(f"{node.name}: antialias is supported only for a size that is no smaller")
    return _stock(node, importer)


def _averaged(node: Node, importer: ExportedProgramImporter) -> Value:
    if any(node.args[6:]) or node.kwargs.get("divisor_override"):
        raise ValueError(f"{node.name}: divisor_override is not supported")
    return _stock(node, importer)


CONVERTERS: dict[str, Converter] = {
    "upsample_nearest2d.vec": _nearest,
    "upsample_bilinear2d.vec": _interpolated,
    "upsample_bicubic2d.vec": _interpolated,
    "_upsample_bilinear2d_aa.default": _antialiased,
    "avg_pool2d.default": _averaged,
    "avg_pool3d.default": _averaged,
}
