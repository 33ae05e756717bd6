"""How the kernels run: tilings, loop orders and micro-kernels, per kind of target."""
