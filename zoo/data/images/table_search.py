"""Tells whether a folder's pictures get their classes from its tables, or from their folders."""

from pathlib import Path

from zoo.base.errors import ZooError
from zoo.data.images.pictures import is_picture
from zoo.data.images.tables import PictureTable
from zoo.data.layout import TRAIN, list_folder, split_named
from zoo.data.sources import DataFile
from zoo.data.sources.mapping import ColumnMap
from zoo.data.text import rows
from zoo.data.text.columns import LABEL_COLUMNS

TABLE_DEPTH = 2  # Tables are looked for so many folders down, as in en/train/0.parquet.


def is_table(path: Path) -> bool:
    is_named_so = rows.suffix(path) in (*rows.JSON_SUFFIXES, *rows.TABLE_SUFFIXES)
    is_about = path.name.lower().startswith(("dataset_", "sample_submission", "samplesubmission"))
    if is_about or path.name == "state.json" or is_picture(path.name):
        return False
    return is_named_so or rows.is_columnar(path)


def tables_in(root: Path, mapping: ColumnMap, notes: list[str]) -> list[Path]:
    """Those that give the folder's pictures other classes than their own folders do."""
    level, found, faults = [root], list[PictureTable](), list[ZooError]()
    for _ in range(TABLE_DEPTH + 1):
        listings = [(folder, *list_folder(folder)) for folder in level]
        for path in (folder / name for folder, _, names in listings for name in names):
            if not is_picture(path.name) and path.is_file() and is_table(path):
                try:
                    found.append(PictureTable.open(DataFile(path, mapping=mapping)))
                except ZooError as error:
                    if rows.is_columnar(path):
                        raise
                    faults.append(error)
        level = [folder / name for folder, inner, _ in listings for name in inner]
    has_classes = bool(found or faults) and _has_classes(root)
    labelled = [t for t in found if t.label and (_names_labels(t) or not has_classes)]
    if faults and not (labelled or has_classes):
        raise faults[0]
    if not any(_overrules_folders(table) for table in labelled):
        return []
    notes += [f"Not using a table: {fault}" for fault in faults]
    return [table.file.path for table in found if table.label or _is_held_out(table.file.path)]


def _names_labels(table: PictureTable) -> bool:
    """Beside class folders, a column such as width is not taken for the classes."""
    return table.label in LABEL_COLUMNS or rows.is_columnar(table.file.path)


def _is_held_out(path: Path) -> bool:
    return any(split_named(name)[0] not in ("", TRAIN) for name in path.parts[-2:])


def _has_classes(root: Path) -> bool:
    """Whether it has several folders that are no splits, or one with several inside."""
    names = list_folder(root)[0]
    is_sorted = sum(not split_named(name)[0] for name in names) > 1
    return is_sorted or any(len(list_folder(root / name)[0]) > 1 for name in names)


def _overrules_folders(table: PictureTable) -> bool:
    """Not if it only repeats them. Beside class folders that it contradicts, only the datasets
    library's metadata file is known to come first."""
    if table.file.mapping.read or rows.is_columnar(table.file.path):
        return True
    pairs = {(Path(path).parent.name, label) for _, path, label in table.entries(None)}
    folders, labels = (set(side) for side in zip(*pairs, strict=True))
    if len(pairs) == len(folders) == len(labels) > 1:
        return False
    if sum(not split_named(name)[0] for name in folders) > 1 and not table.file.name.startswith(
        "metadata."
    ):
        raise ZooError(
            f"{table.file} gives labels in its column {table.label} that the pictures' folders do "
            "not follow. To train by the table, pass it with --data. If the folders are the "
            "classes, add --set data.top_folders=classes."
        )
    return True
