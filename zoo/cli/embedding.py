"""`zoo embed`: a vector for each text or picture."""

import io
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor
from zoo import hub
from zoo.cli.console import print_json
from zoo.cli.inputs import Input, Reading, read_inputs
from zoo.cli.outputs import Destination, check_new
from zoo.data.text.padding import Row, pad_rows, scoring_batches
from zoo.devices.hardware import choose_device, choose_dtype, precision
from zoo.errors import NotFiniteError, ZooError
from zoo.files.atomic import write_atomically
from zoo.loading import find_run, load, load_tokenizer
from zoo.models import family_of
from zoo.models.embedder import Embedder
from zoo.models.images.interface import ImageModel, normalized
from zoo.tasks.task import scoring
from zoo.tokenizer import Tokenizer

BATCH_SIZE = 32

Vectors = NDArray[np.float32]
Run = Callable[..., Vectors]  # from a function of tensors, and arrays for its arguments

log = logging.getLogger(__name__)


def embed_command(
    name: str,
    arguments: Sequence[str],
    prompt: str | None,
    out: Path | None,
    form: str | None,
    device: str | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    array = out if out and out.suffix.lower() == ".npy" and not form else None
    destination = None if array else Destination.of(out, form, as_json)
    if array:
        check_new(array)
    folder = find_run(name)
    if (kind := family_of(hub.read_config(folder.path)).kind) == "volume":
        raise ZooError(f"{name} labels scans, and has no vector for one. Use `zoo predict`.")
    if kind == "image" and prompt is not None:
        raise ZooError(f"--prompt is for models of text, and {name} is not one. Leave it out.")
    run = _runner(device := choose_device(device or "auto"), flags["train.dtype"])
    with tempfile.TemporaryDirectory() as scratch:
        reading = Reading.by_flags("pictures" if kind == "image" else "texts", flags)
        inputs = read_inputs(arguments, reading, Path(scratch))
        _check(inputs)
        model: Any = load(folder.chosen or folder.path, device)
        values = [each.value for each in inputs]
        if kind == "image":
            vectors = _of_pictures(model, values, run)
        else:
            vectors = _of_texts(Embedder(model), load_tokenizer(folder.path), values, prompt, run)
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


def _runner(device: str, dtype: str | None) -> Run:
    dtype = choose_dtype(dtype, device)

    @engine.jit(pure=True)
    def without_gradients(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        with engine.no_grad(), precision(device, dtype):
            return function(*tensors).float()

    def run(function: Callable[..., Tensor], *arrays: NDArray[Any]) -> Vectors:
        tensors = (engine.tensor(each, device=device) for each in arrays)
        if not np.isfinite(vectors := without_gradients(function, *tensors).numpy()).all():
            raise NotFiniteError(f"the model gives NaN or infinite outputs in {dtype}.")
        return np.asarray(vectors)

    return run


def _of_texts(
    model: Embedder, tokenizer: Tokenizer, texts: Sequence[str], prompt: str | None, run: Run
) -> Vectors:
    prompt = model.default_prompt if prompt is None else model.prompts.get(prompt, prompt)
    own = model.model.config.context
    context = min(own, model.context or tokenizer.length_limit or own)
    spell = str.lower if model.lowercases else str
    closing = len(tokenizer.encode("")) - (tokenizer.start_token is not None)
    encoded = tokenizer.encode_batch(spell(prompt + text) for text in texts)
    if not all(encoded):
        raise ZooError("an empty text has no vector from this model. Leave it out.")
    if cut := sum(len(each) > context for each in encoded):
        log.warning(f"Texts cut short by the model's limit of {context:,} tokens: {cut:,}.")
    rows = [
        Row(np.array(x[: min(len(x), context) - closing] + x[len(x) - closing :], np.int32))
        for x in encoded
    ]
    hidden = (
        0 if model.includes_prompt or not prompt else len(tokenizer.encode(spell(prompt))) - closing
    )
    size, found = min(BATCH_SIZE, len(rows)), dict[int, Vectors]()
    for indices in scoring(scoring_batches(rows, size), -(-len(rows) // size)):
        arrays = pad_rows([rows[index] for index in indices], size, context)
        pooled = arrays["mask"] * (np.arange(arrays["mask"].shape[1]) >= hidden)
        vectors = run(model, arrays["tokens"], arrays["mask"], pooled)
        found |= dict(zip(indices.tolist(), vectors, strict=False))
    return np.stack([found[index] for index in range(len(rows))])


def _of_pictures(model: ImageModel, paths: Sequence[str], run: Run) -> Vectors:
    from zoo.data.images.loader import Framing, centre_crops  # Pillow is slow to import.

    config, size, found = model.config, min(BATCH_SIZE, len(paths)), []
    framing = Framing(
        config.image_size, config.interpolation, config.crop, crop_mode=config.crop_mode
    )

    def features(pixels: Tensor) -> Tensor:
        return model.features(normalized(pixels, config))

    for start in scoring(range(0, len(paths), size)):
        pixels = centre_crops(framing, paths[start : start + size])
        found.append(run(features, np.resize(pixels, (size, *pixels.shape[1:])))[: len(pixels)])
    return np.concatenate(found)
