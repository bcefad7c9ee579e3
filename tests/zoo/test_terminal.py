"""Commands whose reader goes away: a closed pipe, a terminal that hangs up, or a full disk."""

import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

from tests.zoo.disturbances import after_step, posix
from tests.zoo.samples import weights
from zoo.cli import main
from zoo.cli.ending import orderly_end
from zoo.cli.streams import end_with_the_reader, lasting_streams

pytestmark = posix


def unread(opener):
    """A stream whose other end is closed."""
    reader, writer = opener()
    os.close(reader)
    return open(writer, "w", buffering=1)


def run_into(out, err, *arguments):
    with out, err, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


@pytest.mark.parametrize("opener", ["pipe", "openpty"])
def test_a_run_that_nobody_reads_ends_whole(recipe, finished, tmp_path, opener):
    streams = unread(getattr(os, opener)), unread(getattr(os, opener))
    assert run_into(*streams, "train", recipe, "--out", "run") == 0
    assert weights(tmp_path / "run") == weights(finished[0])
    assert (tmp_path / "run/report.html").exists()


def test_ctrl_c_that_also_ends_tee_leaves_a_checkpoint_and_a_report(recipe, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    after_step(monkeypatch, 13, lambda _: (os.close(reader), signal.raise_signal(signal.SIGINT)))
    streams = (os.fdopen(each, "w", buffering=1) for each in (writer, os.dup(writer)))
    assert run_into(*streams, "train", recipe, "--out", "run") == 130
    assert (tmp_path / "run/checkpoints/step-00000013.safetensors").exists()
    assert "zoo train --resume --out run" in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_run_under_nohup_goes_on(zoo, recipe, monkeypatch):
    after_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert zoo("train", recipe, "--steps", 3, "--json").json["steps"] == 3
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_closed_pipe_changes_no_exit_code():
    assert run_into(unread(os.pipe), unread(os.pipe), "list") == 0
    assert run_into(unread(os.pipe), unread(os.pipe), "train", "absent") == 1


def test_text_that_is_only_printed_ends_with_its_reader():
    with unread(os.pipe) as out, redirect_stdout(out), lasting_streams():
        end_with_the_reader()
        with pytest.raises(SystemExit, match="0"):
            print("a token", flush=True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_results_that_cannot_be_stored_are_an_error(tmp_path):
    with open("/dev/full", "w") as full, open("log", "w") as log:
        assert run_into(full, log, "list") == 1
    assert "cannot write to standard output" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_leaves_no_half_written_folder(tmp_path, name):
    script = f"""
import pathlib, signal
from zoo.cli.ending import orderly_end
from zoo.files.atomic import new_folder
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with orderly_end(), new_folder(pathlib.Path("export")) as scratch:
    (scratch / "weights").touch()
    signal.raise_signal(signal.{name})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.Signals[name]
    assert not list(tmp_path.iterdir())


def test_what_answers_sigterm_as_a_server_does_answers_a_hang_up():
    answered, before = [], signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with orderly_end():
        signal.signal(signal.SIGTERM, lambda number, frame: answered.append(number))
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert answered == [signal.SIGTERM]
