"""Compiles a Relax function to a model: its tensors, fused groups, kernels and plan."""
