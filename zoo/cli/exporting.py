"""`zoo export`."""

import logging
from pathlib import Path

from zoo import hub, lora
from zoo.cli.console import print_results
from zoo.errors import ZooError
from zoo.loading import load_merged, load_tokenizer
from zoo.models import Bert, HubModel, LanguageModel
from zoo.quantize.models import packed_matrices, unpack
from zoo.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def export_command(name: str, out: Path, dtype: str | None, as_json: bool) -> None:
    hub.check_destination(out)
    model, tokenizer = _load(name, dtype or "fp32")
    if packed_matrices(model):
        log.info("The quantized weights are written unpacked, which takes more room.")
        hub.check_room(model.config, "cpu", model.norm.weight.dtype)
        lora.merge(unpack(model, model.norm.weight.dtype))
    hub.write_model(model, tokenizer, out)
    weights = sum(parameter.numel() for parameter in model.parameters())
    size = sum(file.stat().st_size for file in (out.iterdir() if out.is_dir() else [out]))
    place = "folder" if out.is_dir() else "file"
    print_results({place: str(out), "weights": weights, "bytes": size}, as_json)


def _load(name: str, dtype: str) -> tuple[HubModel, Tokenizer | None]:
    model = load_merged(name, "cpu", dtype)
    if not isinstance(model, HubModel):
        raise ZooError(
            f"{name} holds a {type(model).__name__}, which no other library has. Its weights are "
            "in the run's model.safetensors."
        )
    return model, load_tokenizer(name) if isinstance(model, Bert | LanguageModel) else None
