"""The parts that all attention kernels are put together from."""
