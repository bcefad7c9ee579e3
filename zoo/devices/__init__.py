"""Chooses devices, places models and batches on them, and keeps the ranks of a job in step."""
