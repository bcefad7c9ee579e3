"""The code of scripts/fuzz."""
