"""Tiny text and chats, and a tiny recipe. Shared shapes compile only once."""

import csv
import io
import json

from zoo.data.sources import Sources
from zoo.data.text.corpus import load_corpus
from zoo.tokenizer import Tokenizer

CONTEXT, END = 96, 256

RECIPE = f"""\
base = "gpt2"

[model]
layers = 1
heads = 2
width = 16
context = {CONTEXT}

[train]
batch_size = 2
steps = 12
device = "cpu"

[eval]
batch_size = 2
times = 2
samples = 0

[optimizer.all]
lr = 0.02
"""

TEXT = "".join(f"<b>{number % 7} & {number % 3}</b> is café.\n" for number in range(120))
# Each question, what it refers to, and the answer.
ROWS = [
    ("Name a café, quickly", "", 'Le "Dôme"'),
    ("Count\u2028on", "1; 2\n3", "4,\n\n5"),
    ("棒?", "", "007"),
]
CHATS = [
    [
        {"role": "user", "content": f"{question}\n\n{context}" if context else question},
        {"role": "assistant", "content": answer},
    ]
    for question, context, answer in ROWS
]
SUMS = [{"prompt": f"{a}+{b}", "completion": f"={a + b}"} for a in range(6) for b in range(7)]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def json_array(rows):
    return json.dumps(rows, ensure_ascii=False, indent=2)


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            each if isinstance(each, str) else json.dumps(each) for each in row.values()
        )
    return text.getvalue()


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def data_files(path, patterns):
    found = Sources(str(path), files=patterns).find()
    return [file.path for file in found.train], [file.path for file in found.validation]


def read(path, tokenizer=None, special=False):
    return load_corpus(data_files(path, ["*"])[0], tokenizer or Tokenizer.byte_level(), special)


def examples(corpus):
    """Each example's tokens as they are stored."""
    bounds = zip(corpus.starts, corpus.starts[1:], strict=False)
    return [corpus.tokens[start:stop].tolist() for start, stop in bounds]
