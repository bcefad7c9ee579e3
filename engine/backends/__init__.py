"""Kernel IR to source, and source to machine code."""
