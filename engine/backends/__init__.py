"""Kernel IR to source, and source to machine code. The switches alone are public."""

from engine.switches import cuda, cudnn, mps  # where PyTorch's scripts look for them

__all__ = ["cuda", "cudnn", "mps"]
