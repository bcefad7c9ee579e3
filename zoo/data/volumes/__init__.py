"""CT scans and their segmentations, in KiTS19's layout."""
