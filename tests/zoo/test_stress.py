"""A seeded slice of `scripts/stress fuzz`, and the limits of the readers."""

import os
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from stressing.fuzzing import fuzz
from stressing.readers import READERS

from zoo import ZooError

# Those that once found a fault.
SEEDS = {"pictures.zip": [146, 2193], "volume": [639, 769], "run": [770, 890]}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_clearly_refused(name):
    tally = fuzz(name, [*range(20), *SEEDS.get(name, ())])
    assert tally.findings == {}
    assert tally.outcomes["refused"] or name in ("pictures", "text-folder")  # They skip a file.


def test_the_fuzzer_notices_a_reader_that_trusts_its_file(monkeypatch):
    monkeypatch.setitem(
        READERS, "text", replace(READERS["text"], read=lambda p: p.read_text("utf-8"))
    )
    assert any("UnicodeDecodeError" in finding for finding in fuzz("text", range(20)).findings)


@pytest.mark.parametrize(
    ("name", "file", "phrase"),
    [
        ("recipe", "recipe.toml", "limit of 65,536 bytes"),
        ("squad.json", "squad.json", "limit of 536,870,912 bytes"),
        ("cifar", "test_batch.bin", "limit of 256 MiB"),
        ("model", "model/config.json", "limit of 16,777,216 bytes"),
        ("model", "model/tokenizer.json", "limit of 268,435,456 bytes"),
    ],
)
@pytest.mark.exhaustive
def test_a_file_past_its_limit_is_refused_unread(name, file, phrase):
    path = READERS[name].write(Path(), 500 if name == "squad.json" else 1)
    os.truncate(file, 2**30)  # It is sparse, so it takes no room.
    tracemalloc.start()
    try:
        with pytest.raises(ZooError, match=phrase):
            READERS[name].read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
