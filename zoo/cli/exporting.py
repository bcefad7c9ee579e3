"""`zoo export`."""

import logging
from pathlib import Path

from zoo import hub
from zoo.cli.console import print_results
from zoo.errors import ZooError
from zoo.loading import load_for_export, load_tokenizer
from zoo.models.base import Model
from zoo.models.decoders.interface import LanguageModel
from zoo.models.encoders.interface import Encoder
from zoo.quantize.models import count_weights, packed_matrices

log = logging.getLogger(__name__)


def export_command(name: str, out: Path, dtype: str | None, as_json: bool) -> None:
    hub.check_destination(out)
    model, source = load_for_export(name, dtype)
    if not isinstance(model, Model):
        raise ZooError(
            f"{name} holds a {type(model).__name__}, which no other library has. Its weights are "
            "in the run's model.safetensors."
        )
    tokenizer = load_tokenizer(source) if isinstance(model, Encoder | LanguageModel) else None
    if packed_matrices(model):
        log.info("The quantized weights are written unpacked, which takes more room.")
        hub.check_room(model.config, "cpu", model.dtype)
    hub.write_model(model, tokenizer, out)
    files = [each for each in out.rglob("*") if each.is_file()] if out.is_dir() else [out]
    size = sum(file.stat().st_size for file in files)
    place = "folder" if out.is_dir() else "file"
    print_results({place: str(out), "weights": count_weights(model), "bytes": size}, as_json)
