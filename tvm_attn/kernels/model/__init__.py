"""The kernels for the rest of a model: each computes one tensor from a group of fused nodes."""
