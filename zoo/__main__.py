"""Makes `python -m zoo` the same as the `zoo` command."""

from zoo.cli import main

main()
