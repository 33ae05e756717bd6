"""These kernels behind TVM's own paged KV cache."""
