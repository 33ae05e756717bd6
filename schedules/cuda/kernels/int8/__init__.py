"""The 8-bit kernels on integer tensor cores."""
