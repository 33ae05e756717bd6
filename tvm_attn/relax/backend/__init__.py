"""From a Relax function to a compiled model: tensors, fused groups, kernels and a plan."""
