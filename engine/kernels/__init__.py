"""Templates: tuned kernels for contractions, by target."""
