"""Writes a sound sample of each kind of file that zoo reads, with `count` items in it."""

import contextlib
import csv
import io
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pyarrow.json
import pyarrow.parquet
from PIL import Image

import engine
import zoo
from zoo.config.overrides import Overrides, resolve
from zoo.config.recipes import find_recipe
from zoo.models import Llama, LlamaConfig
from zoo.runs.folder import RunFolder
from zoo.tasks.model_builder import settle
from zoo.train.run import run

_WORDS = ["the", "film", "is", "café", "a", "fine,", '"dull"', "1984", "in", "Oslo."]
_PICTURES = (".jpg", ".png", ".webp", ".bmp", ".gif", ".tif", ".ppm")
RECIPE = """\
base = "gpt2"
model = { layers = 1, heads = 2, width = 16, context = 96 }
data.path = "chats.jsonl"
train = { batch_size = 2, steps = 2, checkpoint_every = 1, device = "cpu" }
eval = { batch_size = 2, samples = 0 }
"""


def sentences(count: int, longest: int = 12) -> Iterator[str]:
    random = np.random.default_rng(0)
    for length in random.integers(2, longest, count):
        yield " ".join(_WORDS[n] for n in random.integers(len(_WORDS), size=length))


def _write(path: Path, text: str) -> Path:
    path.write_text(text, "utf-8")
    return path


def _lines(path: Path, rows: Any) -> Path:
    return _write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _table(path: Path, header: tuple[str, ...], rows: Any) -> Path:
    delimiter = "\t" if path.suffix == ".tsv" else ","
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    return _write(path, text.getvalue())


def recipe(folder: Path, count: int) -> Path:
    prompts = "".join(f"  {json.dumps(text)},\n" for text in sentences(count))
    extra = f"[when.mini.eval]\nprompts = [\n{prompts}]\n"
    return _write(
        folder / "recipe.toml",
        find_recipe("gpt2").read_text("utf-8").replace("[when.mini]", extra + "[when.mini]"),
    )


def text(folder: Path, count: int) -> Path:
    return _write(folder / "book.txt", "\n".join(sentences(count)))


def text_folder(folder: Path, count: int) -> Path:
    for number, sentence in enumerate(sentences(count)):
        _write(folder / f"{number}.md", sentence)
    return folder


def chat_lines(folder: Path, count: int) -> Path:
    chats = (
        {
            "messages": [
                {"role": "user", "content": each},
                {"role": "assistant", "content": each[:9]},
            ]
        }
        for each in sentences(count)
    )
    return _lines(folder / "chats.jsonl", chats)


def chat_array(folder: Path, count: int) -> Path:
    rows = [{"instruction": each, "input": "", "output": each[:9]} for each in sentences(count)]
    return _write(folder / "chats.json", json.dumps(rows, indent=1))


def chat_table(folder: Path, count: int) -> Path:
    turns = ([{"from": "human", "value": s}, {"from": "gpt", "value": s}] for s in sentences(count))
    return _table(folder / "chats.csv", ("id", "conversations"), enumerate(map(repr, turns)))


def labelled(name: str, folder: Path, count: int) -> Path:
    rows = [(each, number % 2) for number, each in enumerate(sentences(count))]
    if name.endswith(".jsonl"):
        return _lines(folder / name, ({"text": each, "label": label} for each, label in rows))
    return _table(folder / name, ("text", "label"), rows)


def columnar(name: str, write: Callable[[Path, int], Path], folder: Path, count: int) -> Path:
    """The rows of a sample of JSON lines, in one row group or batch."""
    table = pyarrow.json.read_json(lines := write(folder, count)).combine_chunks()
    lines.unlink()
    return _stored(folder / name, table)


def _stored(path: Path, table: Any) -> Path:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=len(table))
    else:
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


def document_lines(folder: Path, count: int) -> Path:
    return _lines(folder / "texts.jsonl", ({"text": each} for each in sentences(count, 200)))


def data_set(folder: Path, count: int) -> Path:
    (root := folder / "set").mkdir()
    for split in ("train", "test"):
        columnar(f"{split}-0.parquet", chat_lines, root, count)
    files = "".join(f"  - split: {split}\n    path: {split}-*\n" for split in ("train", "test"))
    _write(root / "README.md", f"---\nconfigs:\n- config_name: en\n  data_files:\n{files}---\n")
    return root


def _questions(count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, each in enumerate(sentences(count, 30)):
        answer = {"text": each.split()[0], "answer_start": 0}
        yield f"{each} {number}", {"id": str(number), "question": "What?", "answers": [answer]}


def nested_questions(folder: Path, count: int) -> Path:
    paragraphs = [{"context": passage, "qas": [entry]} for passage, entry in _questions(count)]
    return _write(
        folder / "squad.json", json.dumps({"data": [{"paragraphs": paragraphs}]}, indent=1)
    )


def question_lines(folder: Path, count: int) -> Path:
    rows = ({"context": passage, **entry} for passage, entry in _questions(count))
    return _lines(folder / "squad.jsonl", rows)


def pictures(folder: Path, count: int) -> Path:
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6  # Turned by a quarter.
    for number in range(max(count, len(_PICTURES))):
        path = (
            folder / "photos" / "ab"[number % 2] / f"{number}{_PICTURES[number % len(_PICTURES)]}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (12, 9, 3), np.uint8)).save(path, exif=exif)
    return folder / "photos"


def picture_table(name: str, folder: Path, count: int) -> Path:
    files = sorted((photos := pictures(folder, count)).glob("*/*"))
    if name.endswith(".csv"):
        rows = ((file.relative_to(folder), file.parent.name) for file in files)
        return _table(folder / name, ("image", "label"), rows)
    held = [{"image": {"bytes": file.read_bytes()}, "label": file.parent.name} for file in files]
    shutil.rmtree(photos)
    return _stored(folder / name, pyarrow.Table.from_pylist(held))


def archive(kind: str, folder: Path, count: int) -> Path:
    packed = shutil.make_archive(str(folder / "photos"), kind, photos := pictures(folder, count))
    shutil.rmtree(photos)
    return Path(packed)


def mnist(folder: Path, count: int) -> Path:
    for name, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
        header = struct.pack(f">3sB{len(shape)}I", b"\0\0\x08", len(shape), *shape)
        (folder / f"t10k-{name}-ubyte").write_bytes(header + np.ones(shape, np.uint8).tobytes())
    return folder


def cifar(folder: Path, count: int) -> Path:
    np.ones((count, 3073), np.uint8).tofile(folder / "test_batch.bin")
    return folder


def volume(folder: Path, count: int) -> Path:
    """An item is a slice, whose side grows to 128 voxels as far as the count does."""
    shape = count, *[min(4 * count, 128)] * 2
    labels = np.random.default_rng(0).integers(0, 3, shape, np.uint8)
    for name, values in (("imaging", labels.astype(np.int16) * 90), ("segmentation", labels)):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{name}.nii")
    return folder


def model(name: str, folder: Path, count: int, context: int = 32) -> Path:
    """An item is a block, whose width grows as far as 256."""
    width = 16 if count < 4 else 256
    engine.manual_seed(0)
    config = LlamaConfig(257, context, layers=count, heads=2, width=width, hidden=width)
    zoo.save(Llama(config), folder / name, zoo.Tokenizer.byte_level())
    return folder / name


def run_folder(folder: Path, count: int) -> Path:
    """An item is a line of its metrics."""
    chat_lines(folder, 8)
    config = settle(resolve(_write(folder / "recipe.toml", RECIPE), Overrides()))
    with contextlib.redirect_stderr(io.StringIO()):
        run(config, home := RunFolder(folder / "run"))
    _lines(home.metrics, ({"step": n, "train_loss": 1 / n, "lr": 0.1} for n in range(1, count + 1)))
    for unread in (folder / "recipe.toml", home.report, home.path / ".lock"):
        unread.unlink()
    return home.path
