"""What a call needs: tensors, the CPU, threads and loaded kernels. Nothing here imports TVM."""
