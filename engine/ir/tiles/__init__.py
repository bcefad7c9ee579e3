"""Tiles: matrices that a block of threads holds together, and copy, dot and pipeline over them."""
