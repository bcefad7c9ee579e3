"""What a run leaves on the disk. See docs/run-folder.md."""
