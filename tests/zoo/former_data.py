"""Writes data that zoo 0.1.0 read otherwise than a new run does. Each gives its recipe."""

import json
from pathlib import Path

from PIL import Image

_BERT = "bert --set model.layers=1 --set model.width=16 --set model.hidden=16 --set model.heads=2"
_GPT2 = "gpt2 --set model.layers=1 --set model.width=16 --set model.heads=2 --set eval.samples=0"
_RESNET = "resnet18 --set model.widths=4,4,4,4 --set model.depths=1,1,1,1 --set data.image_size=8"


def _write(files):
    for name, text in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(text.encode())


def _table(header, row):
    return header + "".join(f"\n{row.format(n, n % 2, n % 3)}" for n in range(20))


def ambiguous_table():
    table = _table("title,text,category,sentiment,weight", "t{0},text {0:02},c{1},{2},1")
    _write({"train.csv": table, "eval.csv": table})
    return _BERT


def pairs():
    _write({"a.csv": _table("question,sentence,label", "why {0},since {0:02},{1}")})
    return _BERT


def long_question():
    answers = {"text": ["red"], "answer_start": [4]}
    row = {"question": "what " * 16, "context": "the red door " * 12, "answers": answers}
    rows = f"{json.dumps(row)}\n{json.dumps(row | {'answers': []})}\n" * 2
    _write({"train.jsonl": rows, "dev.jsonl": rows})
    return f"{_BERT} --context 192"


def readme():
    texts = {name: f"{name} says so. " * 20 for name in ("README.md", "training.txt", "eval.txt")}
    _write(texts | {"a.parquet": "PAR1\x15" + "\0" * 99})
    return f"{_GPT2} --context 16"


def split_folders():
    for number, part in enumerate(("training_set/a", "training_set/b", "test_set/a", "test_set/b")):
        (folder := Path("set", part)).mkdir(parents=True)
        for name in ("0.png", "1.png", "2.png", "3.png", "4.png", "5.pnm", "6.jpg"):
            Image.new("RGB", (8, 8), (60 * number, 0, 0)).save(folder / name)
        (folder / "6.jpg").write_bytes((folder / "6.jpg").read_bytes()[:-2])
    return _RESNET
