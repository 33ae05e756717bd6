"""Turns a spec into a `.so` file. Only `build` and `build_cuda` import TVM."""
