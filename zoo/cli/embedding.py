"""`zoo embed`: a vector for each text or picture."""

import io
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo import hub
from zoo.base.errors import ZooError
from zoo.base.logs import printable
from zoo.cli.console import print_json
from zoo.cli.inputs import Input, Reading, read_inputs
from zoo.cli.outputs import Destination, Fields, check_new, raise_for_faults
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

Result = Vectors | ZooError  # of one input

log = logging.getLogger(__name__)


def embed_command(
    name: str,
    arguments: Sequence[str],
    prompt: str | None,
    out: Path | None,
    form: str | None,
    device: str | None,
    devices: int | None,
    quantize: str | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    array = out if out and out.suffix.lower() == ".npy" and not form else None
    destination = None if array else Destination.of(out, form, as_json, (".npy",))
    if array:
        check_new(array)
    given = flags["eval.batch_size"]
    size = BATCH_SIZE if given is None else convert(given, Positive, "eval.batch_size")
    folder = find_run(name)
    if (kind := family_of(hub.read_config(folder.path)).kind) == "volume":
        raise ZooError(f"{name} labels scans, and has no vector for one. Use `zoo predict`.")
    if kind == "image" and prompt is not None:
        raise ZooError(f"--prompt is for models of text, and {name} is not one. Leave it out.")
    if quantize and kind != "decoder":
        raise ZooError(f"--quantize is for language models, and {name} is not one. Leave it out.")
    placement = placement_for_use(device, devices, kind)
    dtype = choose_dtype(flags["train.dtype"], placement.device)
    with tempfile.TemporaryDirectory() as scratch:
        reading = Reading.by_flags("pictures" if kind == "image" else "texts", flags)
        reading = replace(reading, by_place=as_json or not destination)
        inputs = read_inputs(arguments, reading, Path(scratch))
        if any(each.second is not None for each in inputs):
            raise ZooError("the rows have pairs of texts. Name one with --column text=COLUMN.")
        model: Any = load(folder.chosen or folder.path, placement, quantize=quantize)
        values = [each.value for each in inputs if not each.fault]
        if kind == "image":
            found = _of_pictures(PictureVectors(model, dtype, placement), values, size)
        else:
            embedder = TextVectors(model, load_tokenizer(folder.path), dtype, placement)
            found = _of_texts(embedder, values, prompt, size)
        results = [each.fault or next(found) for each in inputs]
    if all(isinstance(each, ZooError) for each in results):
        raise_for_faults(results[:1])
    _show(inputs, results, array, destination, as_json)
    raise_for_faults(results)


def _show(
    inputs: Sequence[Input],
    results: Sequence[Result],
    array: Path | None,
    destination: Destination | None,
    as_json: bool,
) -> None:
    """Vectors are matched with their inputs by place, so a fault keeps its own."""

    def shown(form: Callable[[Vectors], Fields]) -> Iterator[Fields]:
        return ({"error": str(x)} if isinstance(x, ZooError) else form(x) for x in results)

    if array:
        blank = np.full_like(next(x for x in results if not isinstance(x, ZooError)), np.nan)
        np.save(content := io.BytesIO(), [blank if isinstance(x, ZooError) else x for x in results])
        write_atomically(array, content.getvalue())
    elif destination:
        fields = shown(lambda vector: {"embedding": vector.tolist()})
        entries = ({**given.entry, **each} for given, each in zip(inputs, fields, strict=True))
        cells = shown(lambda vector: {f"embedding_{n}": x for n, x in enumerate(vector)})
        destination.write(inputs, entries, cells)
    if as_json:
        print_json(
            {"embeddings": [None if isinstance(x, ZooError) else x.tolist() for x in results]}
        )
    elif not (array or destination):
        for each in results:
            print(
                f"error: {printable(str(each))}"
                if isinstance(each, ZooError)
                else " ".join(map(str, each))
            )


def _of_texts(
    model: TextVectors, texts: Sequence[str], prompt: str | None, size: int
) -> Iterator[Result]:
    own, context = model.embedder, model.context
    prompt = own.default_prompt if prompt is None else own.prompts.get(prompt, prompt)
    encoded, unpooled = model.encode(texts, prompt)
    if cut := sum(len(each) > context for each in encoded):
        log.warning(f"Texts cut short by the model's limit of {context:,} tokens: {cut:,}.")
    found = dict[int, Vectors]()
    if rows := [model.row(each, context) for each in encoded if each]:
        size = min(size, len(rows))
        for indices in scoring(scoring_batches(rows, size), -(-len(rows) // size)):
            vectors = model.of([rows[index] for index in indices], size, unpooled)
            found |= dict(zip(indices.tolist(), vectors, strict=True))
    ordered = (found[index] for index in range(len(rows)))
    empty = ZooError("an empty text has no vector from this model. Leave it out.")
    return (next(ordered) if each else empty for each in encoded)


def _of_pictures(model: PictureVectors, paths: Sequence[str], size: int) -> Iterator[Result]:
    from zoo.data.images.pictures import examine  # Pillow is slow to import.

    faults = [finding.fault for finding in examine(paths)]
    sound = [path for path, fault in zip(paths, faults, strict=True) if not fault]
    size = min(size, len(sound)) or 1
    starts = scoring(range(0, len(sound), size))
    vectors = iter(
        [each for start in starts for each in model.of(sound[start : start + size], size)]
    )
    return (ZooError(fault) if fault else next(vectors) for fault in faults)
