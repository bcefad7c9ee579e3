"""A run's report.html: one file with no scripts that loads nothing from elsewhere."""
