"""Finds the files of a text data set, and tells those of rows from those of plain text."""

import os
import re
import sysconfig
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.data import former
from zoo.data.layout import (
    HELD_OUT,
    TRAIN,
    first_held_out,
    some,
    split_named,
    splits_among,
    walk,
)
from zoo.data.text import chats, rows
from zoo.files.text import DATA_FORMATS, DOCUMENT_FORMATS, other_format

_ABOUT_DATA = re.compile(
    r"(read[ _-]?me([._-][\w-]{2,5}|\.\w+(?=\.txt))?|licen[cs]e([-.](?!json|[ct]sv)\w+)?"
    r"|copying|notice|citation|changelog|contributing|code_of_conduct|data(set)?[_-]?(card|sheet))"
    r"(\.(md|txt|rst|cff|bib|html?))?|(dataset_(infos?|dict)|dataset-metadata|croissant)\.json"
    r"|sample_?submission\.csv|(md5|sha\d+|check)sums?(\.txt)?"
    r"|_success|_(common_)?metadata|_(started|committed)_\d+|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
# Beside a file that is named for training, so few of these made the data or load it.
_SCRIPT = re.compile(r".*\.(py|sh|ipynb)|(labels|classes|requirements)\.txt", re.IGNORECASE)
_FEW_SCRIPTS = 3
_READABLE = "Give plain text, JSONL, JSON, CSV, Parquet or Arrow"
# Of the standard library: tests and tables of numbers, which teach little, and what is not its own.
_NOT_LIBRARY = {"test", "tests", "idle_test", "encodings", "site-packages", "dist-packages"}


def divided(files: list[Path], root: Path, notes: list[str]) -> tuple[list[Path], list[Path]]:
    """Of a folder's files, those to train on and those to validate on. It names the others."""
    splits = _splits_of(files, root) if os.path.isdir(root) else dict.fromkeys(files, TRAIN)
    chosen = first_held_out(set(splits.values()))
    if unused := [file.name for file, split in splits.items() if split not in (TRAIN, chosen)]:
        notes.append(f"Not training on files that are named as held out: {some(unused)}.")
    train = [file for file, split in splits.items() if split == TRAIN]
    return train, [file for file, split in splits.items() if split == chosen]


def splits_of_paths(paths: Sequence[Path]) -> dict[Path, str]:
    """Of several files and folders that are given, by their own names."""
    folders = [path for path in paths if os.path.isdir(path)]
    named = splits_among(path.name for path in folders)
    splits = {path: named.get(path.name, "") for path in folders}
    splits |= {p: split_named(p.name)[0] for p in paths if p not in splits and p.suffix != ".py"}
    has_train = TRAIN in splits.values()
    return {p: splits[p] if has_train and splits.get(p) in HELD_OUT else TRAIN for p in paths}


def former_files(path: Path, patterns: Sequence[str]) -> tuple[list[Path], list[Path]] | None:
    """Of a folder, as zoo 0.1.0 took them."""
    matching = former.matching_files(path, patterns) if os.path.isdir(path) else []
    texts = [file for file in matching if not other_format(file)]
    return former.split_files(texts, path, holds_rows) if texts else None


def find_files(path: Path, patterns: Sequence[str], notes: list[str]) -> list[Path]:
    """The file itself, or the folder's data that matches a pattern, in a fixed order."""
    if os.path.isfile(path):
        if kind := _unread_format(path):
            raise ZooError(f"{path} is not text but {kind}. {_READABLE}.")
        return [path]
    if not os.path.isdir(path):
        fault = "is neither a file nor a folder" if os.path.exists(path) else "does not exist"
        raise ZooError(
            f"{path} {fault}. Pass --data with a file, a folder, or a hub id such as OWNER/NAME."
        )
    matching = [file for file in walk(path) if _matches(file, path, patterns)]
    if not matching:
        raise ZooError(f"{path} holds no text file that matches {', '.join(patterns)}.")
    return readable(matching, path, notes, [each for each in patterns if not each.startswith("*")])


def readable(
    found: list[Path], root: Path, notes: list[str], asked_for: Sequence[str] = ()
) -> list[Path]:
    """Those that hold the data. The others are named in `notes`, or refused if they hold some."""
    kinds = {file: _unread_format(file) for file in found}
    texts = [file for file, kind in kinds.items() if not kind]
    about, copies = _about_data(texts, root, asked_for), _copies(texts)
    files = [file for file in texts if file not in about and file not in copies]
    others = {file: kind for file, kind in kinds.items() if kind}
    _refuse_unread(others, files)
    if found and not files:
        raise ZooError(f"{root} holds no text file. It has only {some(f.name for f in found)}.")
    _check_one_kind(files, str(root))
    if others:
        notes.append(f"Skipping {len(others):,} files that are not text: {some(others, 1)}.")
    if about:
        notes.append(
            f"Not training on files about the data: {some(f.name for f in sorted(about))}."
        )
    if copies:
        notes.append(f"Taking these for copies in another format: {some(f.name for f in copies)}.")
    return files


def _unread_format(file: Path) -> str:
    kind = other_format(file)
    return "" if kind and rows.is_columnar(file) else kind


def _copies(files: list[Path]) -> dict[Path, None]:
    """Parquet and Arrow files beside one that differs only in its ending, and is read instead."""
    alike: dict[tuple[Path, str], list[Path]] = {}
    for file in files:
        alike.setdefault((file.parent, Path(file.name.removesuffix(".gz")).stem), []).append(file)
    groups = (
        sorted(filter(holds_rows, own), key=rows.is_columnar) for own in alike.values() if own[1:]
    )
    return {file: None for own in groups for file in own[1:] if rows.is_columnar(file)}


def _matches(file: Path, root: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(file.relative_to(root).as_posix(), pattern) for pattern in patterns)


def _about_data(files: list[Path], root: Path, asked_for: Sequence[str]) -> set[Path]:
    """A README and its like. Deep in a tree of documents or code, one is a text like any other."""
    about = {file for file in files if _ABOUT_DATA.fullmatch(file.name)}
    about |= {
        f for f in files if f.name == "state.json" and f.with_name("dataset_info.json") in about
    }
    data = [file for file in files if file not in about]
    if about and data and not holds_rows(data[0]):
        top = max(len(root.parts) + 1, min(len(file.parts) for file in data))
        about = {file for file in about if len(file.parts) <= top}
    scripts = {file for file in data if _SCRIPT.fullmatch(file.name)}
    if len(scripts) <= _FEW_SCRIPTS and any(
        split_named(_stem(file)) == (TRAIN, "") for file in data if file not in scripts
    ):
        about |= scripts
    by_name = [pattern for pattern in asked_for if not pattern.endswith("/*")]
    return {file for file in about if not _matches(file, root, by_name)}


def _refuse_unread(others: dict[Path, str], files: list[Path]) -> None:
    """Rows in another format are data, and so are documents if they are most of the folder.

    One with a readable file of its name beside it has been converted already.
    """
    converted = {(file.parent, _stem(file)) for file in files}
    unread = [file for file in others if (file.parent, _stem(file)) not in converted]
    tables = [file for file in unread if others[file] in DATA_FORMATS.values()]
    documents = [file for file in unread if others[file] in DOCUMENT_FORMATS.values()]
    if lost := tables or (documents if len(documents) > len(files) else []):
        choice = (
            f", or choose the others with --set 'data.files=*{files[0].suffix}'" if files else ""
        )
        raise ZooError(f"{lost[0]} is not text but {others[lost[0]]}. {_READABLE}{choice}.")


def _check_one_kind(files: list[Path], source: str) -> None:
    tables = [file for file in files if holds_rows(file)]
    if tables and (plain := sorted(set(files) - set(tables))):
        raise ZooError(
            f"{source} holds both rows ({tables[0].name}) and plain text ({plain[0].name}). "
            f"Pass --data with one kind, or add --set 'data.files=*{tables[0].suffix}'."
        )


def _splits_of(files: list[Path], root: Path) -> dict[Path, str]:
    """By a folder's name, or by a word in the file's, as in wiki.valid.raw.

    Nothing is held out unless something is named for training, or the rest is a folder's rows.
    """
    has_rows = holds_rows(files[0])
    top = len(Path(os.path.commonpath(files)).parts)
    folders = {file: file.parts[top:-1][: None if has_rows else 1] for file in files}
    by_folder = splits_among({name for names in folders.values() for name in names})
    splits = {}
    for file in files:
        split = next((by_folder[name] for name in folders[file] if name in by_folder), "")
        if not split and file.suffix != ".py":  # There, train and test say what the code does.
            split = split_named(file.name)[0]
        splits[file] = split if split in (TRAIN, *HELD_OUT) else ""
    is_bare = {f: by_folder.keys() & folders[f] or not split_named(_stem(f))[1] for f in files}
    if TRAIN not in splits.values():  # Then blood_test.csv is data, and only test.csv is not.
        splits = {file: splits[file] if has_rows and is_bare[file] else "" for file in files}
    elif not has_rows and not all(splits.values()):  # Such as "Turing test.txt".
        partnered = splits_among(file.name for file in files)
        splits = {f: splits[f] if is_bare[f] or f.name in partnered else "" for f in files}
    if all(split in HELD_OUT for split in splits.values()):
        return dict.fromkeys(files, TRAIN)
    return {file: split or TRAIN for file, split in splits.items()}


def standard_library() -> tuple[Path, list[Path]]:
    """The folder and the source files of this Python's standard library."""
    root, files = Path(sysconfig.get_path("stdlib")), []
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)
        files += [Path(parent, name) for name in sorted(names) if re.fullmatch(r"\w+\.py", name)]
    if not files:
        raise ZooError(f"this Python has no source files in {root}. Pass --data with some text.")
    return root, files


def _stem(file: Path) -> str:
    return file.name.lower().partition(".")[0]


def holds_rows(file: Path) -> bool:
    """By its name, or else by its start, as when Notepad has added .txt."""
    is_named_so = rows.suffix(file) in (*rows.JSON_SUFFIXES, *rows.TABLE_SUFFIXES)
    return is_named_so or rows.is_columnar(file) or chats.has_layout(rows.first_names(file))
