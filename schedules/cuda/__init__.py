"""How the kernels run on NVIDIA GPUs."""
