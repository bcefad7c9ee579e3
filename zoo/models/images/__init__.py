"""Models that classify pictures."""
