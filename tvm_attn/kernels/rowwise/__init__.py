"""Kernels that load a row, change it and store it."""
