"""The passes that turn a kernel into launches of CUDA code."""
