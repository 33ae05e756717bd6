"""The builder, dtypes, arithmetic and operands that all kernels are written with."""
