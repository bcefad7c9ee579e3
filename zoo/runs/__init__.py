"""What a run leaves on the disk. See docs/training.md."""
