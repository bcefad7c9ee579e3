"""The code of scripts/replay."""
