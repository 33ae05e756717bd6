"""From a spec to a `.so` file. Only `build` and `tuning` import TVM."""
