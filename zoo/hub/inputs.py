"""An export's record of the settings by which its run read inputs, which no weight tells."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError, check_format
from zoo.files.json_file import read_object
from zoo.hub.architectures import ADAPTER_MODEL_FILE

INPUTS_KEY, INPUTS_FORMAT = "zoo_inputs", 1  # in config.json, or an adapter's model_config.json
# All that a record may set, as it may come from a stranger.
RECORDED = (
    *("data.text_column", "data.pair_column", "data.columns", "data.template", "data.context"),
    *("data.unanswerable", "data.white_level", "eval.overlap"),
)


def read_inputs(folder: Path) -> dict[str, Any]:
    """The settings by "section.key". Those of an adapter are its own, and never its base's."""
    files = (folder / name for name in (ADAPTER_MODEL_FILE, "config.json"))
    path = next(filter(Path.exists, files), None)
    if not path or (record := read_object(path).get(INPUTS_KEY)) is None:
        return {}
    if not isinstance(record, dict):
        raise ZooError(f"{path}: {INPUTS_KEY} must be a JSON object. Mend the file.")
    check_format(record.get("format"), INPUTS_FORMAT, f"{INPUTS_KEY} in {path}")
    return {key: record[key] for key in RECORDED if key in record}


def write_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {INPUTS_KEY: {"format": INPUTS_FORMAT, **inputs}} if inputs else {}
