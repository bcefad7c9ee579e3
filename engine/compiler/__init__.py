"""From a graph to a plan: simplify, lay out, fuse, emit kernels, and plan memory."""
