"""The public functions: each checks its arguments, names a kernel spec and calls the kernel."""
