"""The one trainer, which serves every recipe."""
