"""Runs llama.cpp's programs, if they are on the PATH."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"put llama.cpp's {program} on the PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def tokens_of(path, text):
    return json.loads(
        run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable")
    )


def last_logits(path, text):
    with tempfile.TemporaryDirectory() as folder:
        exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-c", 256
        run(
            "llama-debug",
            "-m",
            path,
            "-p",
            text,
            "--save-logits",
            "--logits-output-dir",
            folder,
            *exact,
        )
        return np.fromfile(Path(folder, f"llamacpp-{Path(path).stem}.bin"), np.float32)
