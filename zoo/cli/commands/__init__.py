"""Each command's flags and help. Its work is imported only when it runs, so `--help` is instant."""
