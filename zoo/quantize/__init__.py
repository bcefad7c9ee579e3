"""Keeps a language model's matrices in 8 or 4 bits. See docs/generating.md."""
