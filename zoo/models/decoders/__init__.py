"""Models that continue text."""
