"""The kernel IR: structured loops over typed scalars and vectors, under every back end."""
