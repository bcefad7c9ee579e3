"""Loads a folder's pictures once, with no PyTorch, and prints each process's peak KiB."""

import re
import sys
from pathlib import Path

from zoo.data.images.folders import list_images
from zoo.data.images.loader import Framing, TrainingImages
from zoo.data.workers import shared_workers

BATCH = 64

if __name__ == "__main__":
    workers = shared_workers(0)
    files = list_images(Path(sys.argv[1]), workers)
    loader = TrainingImages(files, Framing(224, least_area=0.08), workers, 0, BATCH)
    for index in range(len(files) // BATCH):
        loader.batch(0, index)
    for process in ("self", *(each.pid for each in workers.processes)):
        print(*re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()))
