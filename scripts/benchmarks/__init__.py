"""The code of scripts/bench."""
