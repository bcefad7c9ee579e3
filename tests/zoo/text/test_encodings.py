"""Text in the encodings that people save it in, and text that is damaged."""

import gzip
from pathlib import Path

import chardet
import pytest

from zoo import ZooError
from zoo.files.text import STRETCH_BYTES, read_blocks

PLAIN = "The food was good, and the service was quick.\n"


def read(content):
    Path("a.txt").write_bytes(content)
    return "".join(read_blocks(Path("a.txt")))


@pytest.mark.parametrize("lines", [2, 30_000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", "A naïve café ☕"),
        ("cp1252", "A naïve café, “as it’s called”, for 5 €"),
        ("cp1252", "The price is £5"),
        ("cp1250", "Zażółć gęślą jaźń, to był dobry film.\n" * 5),
        ("cp1251", "Привет, как дела? Это очень хороший фильм.\n" * 5),
        ("shift_jis", "これは日本語のテキストです。映画はとても良かった。\n" * 5),
        ("gbk", "这是一个非常好的电影，我很喜欢。\n" * 5),
    ],
    ids=lambda value: value[:9].encode("ascii", "ignore").decode(),
)
def test_the_encoding_is_found_however_late_it_shows(encoding, text, lines):
    text = PLAIN * lines + text
    assert read(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("café\n".encode() + PLAIN.encode() * 30_000 + b"caf\xe9\n", 30_002),
        (b"fine\ncaf\xe9\n" + "très naïve\n".encode() * 3, 2),
        ("café\nwith a cut é".encode()[:-1], 2),
        ("one\ntwo\nthree".encode("utf-16")[:-1], 3),
        ("one\ntwo\n".encode("utf-8-sig") + b"caf\xe9 cr\xe8me", 3),
        (("A naïve café.\n" + PLAIN * 5000).encode("cp1252") + b"\x81", 5002),
    ],
    ids=["late", "first", "cut", "utf-16", "marked", "cp1252"],
)
def test_bytes_that_do_not_decode_stop_at_their_line(content, line):
    with pytest.raises(ZooError, match=f"a.txt, line {line}: not Unicode"):
        read(gzip.compress(content, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_library_alone_would_misread_damaged_utf8(encoding):
    """Once this fails, zoo's own check for it can go."""
    content = ("Le café était très bon.\n" * 50).encode(encoding) + b"caf\xe9\n"
    assert "café était" not in content.decode(chardet.detect(content)["encoding"])


@pytest.mark.parametrize("cut", ["\r\n", "é"])
def test_what_lies_across_two_reads_is_whole(cut):
    text = "a" * (STRETCH_BYTES - 1) + cut + "b"
    assert read(text.encode()) == text.replace("\r", "")


def test_an_encoding_is_announced_once_for_each_file(tmp_path, caplog):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in paths * 2:
        path.write_bytes("Très bon, déjà vu à Noël. ".encode("cp1252") * 9)
        assert "".join(read_blocks(path)).startswith("Très bon")
    assert [each.partition(" is not UTF-8")[0] for each in caplog.messages] == [*map(str, paths)]
