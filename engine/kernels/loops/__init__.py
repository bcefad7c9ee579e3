"""The general kernels: maps, reductions, scans and scatters, from loop nests."""
