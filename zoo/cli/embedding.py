"""`zoo embed`: a vector for each text or picture."""

import io
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo import hub
from zoo.base.errors import ZooError
from zoo.cli.console import print_json
from zoo.cli.inputs import Input, Reading, read_inputs
from zoo.cli.outputs import Destination, check_new
from zoo.config.sections import Positive
from zoo.config.values import convert
from zoo.data.text.padding import scoring_batches
from zoo.devices.hardware import choose_dtype, placement_for_use
from zoo.embed import PictureVectors, TextVectors, Vectors
from zoo.files.atomic import write_atomically
from zoo.loading import find_run, load, load_tokenizer
from zoo.models import family_of
from zoo.tasks.task import scoring

BATCH_SIZE = 32

log = logging.getLogger(__name__)


def embed_command(
    name: str,
    arguments: Sequence[str],
    prompt: str | None,
    out: Path | None,
    form: str | None,
    device: str | None,
    devices: int | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    array = out if out and out.suffix.lower() == ".npy" and not form else None
    destination = None if array else Destination.of(out, form, as_json)
    if array:
        check_new(array)
    given = flags["eval.batch_size"]
    size = BATCH_SIZE if given is None else convert(given, Positive, "eval.batch_size")
    folder = find_run(name)
    if (kind := family_of(hub.read_config(folder.path)).kind) == "volume":
        raise ZooError(f"{name} labels scans, and has no vector for one. Use `zoo predict`.")
    if kind == "image" and prompt is not None:
        raise ZooError(f"--prompt is for models of text, and {name} is not one. Leave it out.")
    placement = placement_for_use(device, devices, kind)
    dtype = choose_dtype(flags["train.dtype"], placement.device)
    with tempfile.TemporaryDirectory() as scratch:
        reading = Reading.by_flags("pictures" if kind == "image" else "texts", flags)
        inputs = read_inputs(arguments, reading, Path(scratch))
        _check(inputs)
        model: Any = load(folder.chosen or folder.path, placement)
        values = [each.value for each in inputs]
        if kind == "image":
            vectors = _of_pictures(PictureVectors(model, dtype, placement), values, size)
        else:
            vectors = _of_texts(
                TextVectors(model, load_tokenizer(folder.path), dtype, placement),
                values,
                prompt,
                size,
            )
    if array:
        np.save(content := io.BytesIO(), vectors)
        write_atomically(array, content.getvalue())
    elif destination:
        entries = (
            {**x.entry, "embedding": v.tolist()} for x, v in zip(inputs, vectors, strict=True)
        )
        cells = ({f"embedding_{n}": value for n, value in enumerate(each)} for each in vectors)
        destination.write(inputs, entries, cells)
    if as_json:
        print_json({"embeddings": vectors.tolist()})
    elif not (array or destination):
        print("\n".join(" ".join(map(str, each)) for each in vectors))


def _check(inputs: Sequence[Input]) -> None:
    """Vectors are matched with their inputs by place, so none may be missing."""
    if fault := next((each.fault for each in inputs if each.fault), None):
        raise fault
    if inputs[0].second is not None:
        raise ZooError("the rows have pairs of texts. Name one with --column text=COLUMN.")


def _of_texts(model: TextVectors, texts: Sequence[str], prompt: str | None, size: int) -> Vectors:
    own, context = model.embedder, model.context
    prompt = own.default_prompt if prompt is None else own.prompts.get(prompt, prompt)
    encoded, unpooled = model.encode(texts, prompt)
    if not all(encoded):
        raise ZooError("an empty text has no vector from this model. Leave it out.")
    if cut := sum(len(each) > context for each in encoded):
        log.warning(f"Texts cut short by the model's limit of {context:,} tokens: {cut:,}.")
    rows = [model.row(each, context) for each in encoded]
    size, found = min(size, len(rows)), dict[int, Vectors]()
    for indices in scoring(scoring_batches(rows, size), -(-len(rows) // size)):
        vectors = model.of([rows[index] for index in indices], size, unpooled)
        found |= dict(zip(indices.tolist(), vectors, strict=True))
    return np.stack([found[index] for index in range(len(rows))])


def _of_pictures(model: PictureVectors, paths: Sequence[str], size: int) -> Vectors:
    size = min(size, len(paths))
    starts = scoring(range(0, len(paths), size))
    return np.concatenate([model.of(paths[start : start + size], size) for start in starts])
