"""Text and chats as people save them, and the cache of their tokens."""

import gzip
import json
import os
import re
import tracemalloc
from pathlib import Path

import pytest
import tokenizers

from tests.zoo.text import texts
from tests.zoo.text.texts import (
    CHATS,
    END,
    ROWS,
    data_files,
    examples,
    json_lines,
    read,
    table,
    write,
)
from zoo.base.errors import ZooError
from zoo.data.text import corpus, rows
from zoo.tokenizer import Tokenizer

SPEAKERS = {"user": "human", "assistant": "gpt"}
LAYOUTS = {
    "messages": [{"messages": chat} for chat in CHATS],
    "sharegpt": [
        {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in chat]}
        for chat in CHATS
    ],
    "alpaca": [{"instruction": q, "prompt": "?", "input": c, "output": a} for q, c, a in ROWS],
    "dolly": [{"instruction": q, "context": c, "response": a, "category": ""} for q, c, a in ROWS],
    "prompt": [{"Prompt": q["content"], "Completion": a["content"]} for q, a in CHATS],
}
WRITERS = {
    "data.jsonl": json_lines,
    "data.JSON": texts.json_array,
    "data.csv": table,
    "data.tsv": lambda rows: table(rows, "\t"),
    "data.jsonl.txt": json_lines,
    "commas.txt": lambda rows: json_lines(rows).replace("}\n", "},\n"),
    "array.txt": texts.json_array,
    "table.txt": lambda rows: table([{"id": "1", **row} for row in rows], ";"),
}
GOOD = '{"prompt": "a", "completion": "b"}\n'


@pytest.fixture(scope="module")
def expected():
    marked = map(Tokenizer.byte_level().encode_chat_marked, CHATS)
    return [[t if mark else ~t for t, mark in zip(*each, strict=True)] for each in marked]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_recognized_in_every_kind_of_file(layout, name, expected):
    assert examples(read(write(Path(name), WRITERS[name](LAYOUTS[layout])))) == expected


@pytest.mark.parametrize("name", ["data.jsonl", "data.JSON", "data.csv"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_marks_line_ends_and_blank_lines_give_the_clean_examples(name, ending, encoding, expected):
    first, rest = WRITERS[name](LAYOUTS["alpaca"]).split("\n", 1)
    text = f"\n{first}\n  \n\n{rest}\n\n".replace("\n", ending)
    assert "\u2028" in text
    assert examples(read(write(Path(name), text, encoding))) == expected


def test_a_spreadsheet_may_have_a_title_semicolons_and_empty_rows(expected):
    text = "sep=;\nOur chats;;;\n;;;\n" + table(LAYOUTS["dolly"], ";") + ";;;\n"
    assert examples(read(write(Path("data.csv"), text))) == expected


def test_spaces_after_delimiters_and_nul_padding_are_not_text():
    typed = write(Path("typed.csv"), 'prompt, completion\nA question\0, "Yes, it is"\n')
    clean = write(Path("clean.csv"), 'prompt,completion\nA question,"Yes, it is"\n')
    assert examples(read(typed)) == examples(read(clean))


def test_a_cell_may_hold_messages_as_pandas_writes_them(expected):
    text = table([{"messages": repr(chat)} for chat in CHATS])
    assert examples(read(write(Path("data.csv"), text))) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_like_the_clean_file_even_when_gzipped(encoding):
    path = Path("notes.txt.gz")
    path.write_bytes(gzip.compress(texts.TEXT.replace("\n", "\r\n").encode(encoding)))
    assert examples(read(path)) == [list(texts.TEXT.encode())]


@pytest.mark.parametrize(
    "row, fault",
    [
        ('{"prompt": "a", "completion": "b"', "not valid JSON"),
        ('{"prompt": "a", "completion": "b}', "not valid JSON"),
        ("{'prompt': 'a'}", "not valid JSON"),
        ('{"prompt": "a"}', "its fields are ['prompt']"),
        ('{"prompt": "a", "completion": null}', "completion must be text"),
        ('{"prompt": "\\ud800", "completion": "b"}', "surrogate"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "the assistant has no turn"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        ('{"messages": "hello"}', "must be a list of messages"),
        ('{"text": "a"}', "the rows before are chats"),
        ('{"prompt": " ", "completion": "b"}', "prompt is empty"),
        ('{"prompt": "a", "completion": "b",}', "no comma before a bracket"),
        ("42", "must be an object"),
        pytest.param('{"a": ' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(row, fault, tmp_path):
    path = write(Path("data.jsonl"), f"{GOOD}\n{row}\n{GOOD}")
    with pytest.raises(ZooError, match=rf"data\.jsonl, line 3: .*{re.escape(fault)}"):
        read(path)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "name, content, fault",
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv, line 4: it has 3 cells"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "a.csv, line 3: it has 1 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "a.csv, line 2: unexpected end"),
        ("a.csv", b"left,right\na,b\n", "a.csv needs a header"),
        ("a.csv", b"prompt,answer,Answer\na,b,c\n", "two columns are named 'answer'"),
        ("a.json", b"[\n" + GOOD.encode(), "a.json, line 3: the array has no closing ]"),
        ("a.txt", "é\n\n".encode() + b"\xff", "a.txt, line 3: not Unicode"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "a.txt is not text"),
        ("a.txt", b"{\\rtf1\\ansi Some words}", "a.txt is not text but rich text"),
        ("a.csv", b"PK\x03\x04 some cells", "a file of Excel"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        pytest.param(
            "a.jsonl",
            json_lines([{"messages": CHATS[0] * 251}]).encode(),
            "line 1: the chat has over 500 messages",
            id="long",
        ),
        ("a.txt", gzip.compress(b"some text", mtime=0)[:-9], "cannot read a.txt"),
        (
            "a.jsonl",
            b'{"input": "a", "output": "b"}\n{"instruction": "a", "input": "", "output": "b"}',
            "a.jsonl, line 1: it has no instruction",
        ),
        ("a.txt", b"", "at least 2 are needed"),
        ("a.jsonl", b"\n", "at least 2 are needed"),
    ],
)
def test_a_broken_file_is_explained(name, content, fault):
    Path(name).write_bytes(content)
    with pytest.raises(ZooError, match=re.escape(fault)):
        read(Path(name))


@pytest.mark.parametrize("name", ["data.jsonl", "data.JSON"])
def test_rows_are_streamed_and_one_beyond_the_limit_is_refused(name, expected, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 200)
    assert examples(read(write(Path(name), WRITERS[name](LAYOUTS["prompt"] * 9)))) == expected * 9
    with pytest.raises(ZooError, match="over 200 characters"):
        read(write(Path(name), WRITERS[name]([{"text": "long " * 200}])))


def test_a_folder_is_its_text_files_in_order_with_an_end_token_between(caplog):
    for name, text in {
        "b.md": "B",
        "a/x.py": "X",
        "a.txt": "A",
        "empty": "",
        "p.png": "ab\0",
    }.items():
        write(Path("notes", name), text)
    for name in (".DS_Store", "._a.txt", "Thumbs.db", ".git/config", "~$a.txt"):
        write(Path("notes", name), "clutter")
    assert examples(read(Path("notes"))) == [[ord("A"), END], [ord("B"), END], [ord("X")]]
    assert "Skipping 1 files that are not text" in caplog.text


def test_a_folder_keeps_its_validation_and_test_files_out_of_training():
    for name in ("train.jsonl", "valid.jsonl", "test.jsonl", "README.md"):
        write(Path("set", name), GOOD if name.endswith("l") else "About")
    assert data_files("set", ["*"]) == ([Path("set/train.jsonl")], [Path("set/valid.jsonl")])
    write(Path("set/notes.txt"), "Some text")
    with pytest.raises(ZooError, match=r"both rows .* and plain text \(notes.txt\)"):
        data_files("set", ["*"])
    assert data_files("set", ["*.txt"]) == ([Path("set/notes.txt")], [])


def test_a_special_token_in_a_text_is_text_unless_asked_for():
    path = write(Path("a.jsonl"), json_lines([{"text": "a<|endoftext|>"}]))
    assert examples(read(path)) == [list(b"a<|endoftext|>")]
    assert examples(read(path, special=True)) == [[ord("a"), END]]


def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole():
    text = "".join(f"the {n % 97}th line  isn't\n\n   so long, is it?\n" for n in range(5000))
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([text[:5000]], vocab_size=400, show_progress=False)
    assert len(list(corpus.read_pieces(write(Path("a.txt"), text)))) > 2
    assert examples(read(Path("a.txt"), Tokenizer(backend.to_str(), {}))) == [
        backend.encode(text).ids
    ]


def test_memory_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr(corpus, "BATCH_CHARACTERS", 1)
    monkeypatch.setattr("zoo.files.text.HEAD_BYTES", 1000)
    peaks = []
    for size in (200_000, 1_000_000):
        path = write(Path(f"{size}.txt"), "word " * (size // 5))
        tracemalloc.start()
        assert len(read(path).tokens) == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_the_cache_is_used_until_the_text_changes_or_it_is_damaged(tmp_path, caplog):
    caplog.set_level("INFO")
    path = write(Path("a.txt"), "first")
    assert examples(read(path)) == examples(read(path)) == [list(b"first")]
    assert caplog.text.count("Tokenizing") == 1
    (stored,) = (tmp_path / "cache/tokens").iterdir()
    content = stored.read_bytes()
    assert json.loads(content[content.index(b'{"format"') : -8])["format"] == 2
    for damaged in (content[:-3], content[2:], b"", content.replace(b'mat": 2', b'mat": 3')):
        stored.write_bytes(damaged)
        assert examples(read(path)) == [list(b"first")]
        assert stored.read_bytes() == content
    assert examples(read(write(path, "second"))) == [list(b"second")]


def test_what_a_killed_process_left_in_the_cache_is_removed(tmp_path):
    old, recent = (write(tmp_path / f"cache/tokens/.a.{n}.partial/a", "") for n in (1, 2))
    for path in (old, old.parent, recent.parent):
        os.utime(path, (0, 0))
    read(write(Path("a.txt"), "text"))
    assert (old.exists(), recent.exists()) == (False, True)


def test_real_dolly_rows_are_chats_with_their_answers(real_data):
    path = real_data("chat/dolly-1k.jsonl")
    answers = [json.loads(line)["output"] for line in path.read_bytes().splitlines()]
    trained = [bytes(token for token in chat if 0 <= token < END) for chat in examples(read(path))]
    assert trained == [answer.replace("\r\n", "\n").strip().encode() for answer in answers]
