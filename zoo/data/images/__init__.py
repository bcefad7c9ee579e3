"""The standard sets of small images, and folders of pictures."""
