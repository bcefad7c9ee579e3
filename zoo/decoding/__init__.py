"""Decodes many sequences at once from a paged cache. `zoo generate` and `zoo serve` share it."""
