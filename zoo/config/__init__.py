"""Settings: their schema, the TOML files that hold them, and the flags that override them."""
