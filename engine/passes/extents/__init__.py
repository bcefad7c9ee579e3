"""Run-time extents: one plan for graphs that differ only in their sizes, up to a bound."""
