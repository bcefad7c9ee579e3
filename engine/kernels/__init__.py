"""From loop nests to the kernel IR: the general kernels, and each algorithm for all GPUs."""
