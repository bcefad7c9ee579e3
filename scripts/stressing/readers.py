"""Each reader with its sample. Reading goes as far as the commands go before they compute."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import zoo
from stressing import samples
from zoo.config.overrides import Overrides, override, resolve
from zoo.config.toml import format_toml
from zoo.data.images.loader import Framing, centre_crops, random_crops
from zoo.data.images.sets import PictureSet
from zoo.data.images.standard import DATA_SETS
from zoo.data.sources import DataFile, Sources
from zoo.data.text.columns import Columns
from zoo.data.text.corpus import load_corpus
from zoo.data.text.detection import detect_kind
from zoo.data.text.labelled import read_labelled
from zoo.data.text.questions import read_questions
from zoo.data.text.spans import make_windows
from zoo.data.text.splits import hold_out
from zoo.data.volumes.cases import find_cases, prepare_cases
from zoo.data.volumes.scans import Preparation
from zoo.report.page import render_report
from zoo.runs.accounts import read_account
from zoo.runs.folder import RunFolder
from zoo.tokenizer.pairs import PairTokenizer
from zoo.train.run import prepare

_IN_THIS_PROCESS: Any = SimpleNamespace(map=map)  # In place of workers, so that all is measured.
_CHAT = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Reader:
    write: Callable[[Path, int], Path]
    read: Callable[[Path], object]
    many: (
        int  # Items enough to be timed, and still within the limits when there are ten times more.
    )
    few: int = 3


@contextlib.contextmanager
def sandbox() -> Iterator[Path]:
    """A scratch folder, with the data cache in it. Logs are off, and nothing is downloaded."""
    offline = zoo.ZooError("nothing is downloaded here.")
    with (
        tempfile.TemporaryDirectory(prefix="stress-") as scratch,
        mock.patch("zoo.data.cache.root", lambda: Path(scratch, "cache")),
        mock.patch("zoo.hub.download.fetch", side_effect=offline),
        mock.patch("zoo.data.on_hub.snapshot", side_effect=offline),
        mock.patch("zoo.data.download._chunks", side_effect=offline),
    ):
        logging.disable()
        try:
            yield Path(scratch)
        finally:
            logging.disable(logging.NOTSET)


def _recipe(path: Path) -> object:
    return format_toml(resolve(path, Overrides()).to_table())


def _corpus(path: Path) -> object:
    corpus = load_corpus(Sources(str(path)).find().train, zoo.Tokenizer.byte_level(), False)
    return hold_out(corpus, 256, True, 0.05, (0, 0))


def _labelled(path: Path) -> object:
    detect_kind([DataFile(path)], Columns())
    return read_labelled([path], Columns()).digest


def _questions(path: Path) -> object:
    detect_kind([DataFile(path)], Columns())
    return make_windows(read_questions([path]), PairTokenizer.byte_level(), 128)


def _pictures(path: Path) -> None:
    """What the flat lets through must decode, or a run would stop halfway."""
    files = PictureSet(Sources(str(path)), _IN_THIS_PROCESS).train
    for name in files.paths(range(len(files))):
        try:
            centre_crops(Framing(8), [name])
            random_crops(Framing(8, least_area=0.3), [(name, "seed")])
        except zoo.ZooError as error:
            raise AssertionError("a picture that was found sound cannot be read") from error


def _standard(name: str, path: Path) -> object:
    return DATA_SETS[name].load(str(path), ["test"])


def _volume(path: Path) -> object:
    how = Preparation(3, (1.6, 1.2, 1.2), (-79, 304), 101, 76.9)
    return prepare_cases(find_cases(path), how, _IN_THIS_PROCESS)


def _model(path: Path) -> object:
    tokenizer = zoo.load_tokenizer(path)
    tokenizer.decode(tokenizer.encode_chat(_CHAT))
    return zoo.load(path, "cpu")


def _run(path: Path) -> object:
    """As resuming, and then as loading. Damage must not send it to other data or devices."""
    folder, data = RunFolder(path), str(path.with_name("chats.jsonl"))
    fixed = {
        "data.path": data,
        "data.validation_path": "",
        "train.device": "cpu",
        "train.devices": 1,
    }
    config = override(folder.read_config(), Overrides(flags=fixed))
    trainer, _ = prepare(config, path)
    trainer.start(folder)
    render_report(read_account(folder))
    return _model(path)


READERS = {
    "recipe": Reader(samples.recipe, _recipe, 100),
    "text": Reader(samples.text, _corpus, 30_000),
    "text-folder": Reader(samples.text_folder, _corpus, 500),
    "chats.jsonl": Reader(samples.chat_lines, _corpus, 2000),
    "chats.json": Reader(samples.chat_array, _corpus, 2000),
    "chats.csv": Reader(samples.chat_table, _corpus, 2000),
    **{
        name: Reader(partial(samples.labelled, name), _labelled, 20_000)
        for name in ("labels.csv", "labels.tsv", "labels.jsonl")
    },
    **{
        f"{name}.{kind}": Reader(partial(samples.columnar, f"{name}.{kind}", write), read, many)
        for name, write, read, many in (
            ("texts", samples.document_lines, _corpus, 5000),
            ("chats", samples.chat_lines, _corpus, 2000),
            ("labels", partial(samples.labelled, "labels.jsonl"), _labelled, 20_000),
        )
        for kind in ("parquet", "arrow")
    },
    "data-set": Reader(samples.data_set, _corpus, 2000),
    "squad.json": Reader(samples.nested_questions, _questions, 1500),
    "squad.jsonl": Reader(samples.question_lines, _questions, 1500),
    "pictures": Reader(samples.pictures, _pictures, 300),
    "pictures.zip": Reader(partial(samples.archive, "zip"), _pictures, 300),
    "pictures.tar": Reader(partial(samples.archive, "tar"), _pictures, 300),
    **{
        name: Reader(partial(samples.picture_table, name), _pictures, 300)
        for name in ("pictures.csv", "pictures.parquet")
    },
    "mnist": Reader(samples.mnist, partial(_standard, "mnist"), 20_000),
    "cifar": Reader(samples.cifar, partial(_standard, "cifar10"), 5000),
    "volume": Reader(samples.volume, _volume, 128),
    "model": Reader(partial(samples.model, "model"), _model, 4, few=1),
    "model.gguf": Reader(partial(samples.model, "model.gguf"), _model, 4, few=1),
    "run": Reader(samples.run_folder, _run, 20_000),
}
