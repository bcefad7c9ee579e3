"""Tensors as mutable cells over the pure graph: writes, realization, backward and jit."""
