"""A dry run from a model on the hub downloads no weights, and plans as if it had."""

import json
from pathlib import Path

import pytest

import engine
import zoo as library
from tests.zoo.text.texts import TEXT, write
from zoo import lora
from zoo.models import Llama, LlamaConfig
from zoo.tokenizer import Tokenizer

LLAMA = LlamaConfig(257, 32, layers=1, heads=2, key_value_heads=2, width=64, hidden=64)
PLAN = "--dry-run", "--json", "--context=16", "--device=cuda:90"


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.fixture
def published(hub_server):
    library.save(model := Llama(LLAMA).to(engine.bfloat16), "base", Tokenizer.byte_level())
    lora.adapt(model, 2, 4)
    library.save(model, "adapter", adapter_of="base")
    settings = json.loads((path := Path("adapter/adapter_config.json")).read_text())
    path.write_text(json.dumps(settings | {"base_model_name_or_path": "some/base"}))
    hub_server.models |= {f"some/{name}": files_of(name) for name in ("base", "adapter")}
    write(Path("text.txt"), TEXT)
    write(Path("pairs.jsonl"), '{"prompt": "a", "chosen": "b", "rejected": "c"}\n' * 40)
    return hub_server


@pytest.mark.parametrize(
    "flags",
    [
        "sft --from=some/base --lora=2",
        "sft --from=some/base --lora=2 --quantize=nf4",
        "sft --from=some/adapter --devices=2 --strategy=fsdp",
        "distill --from=base --teacher=some/base --data=text.txt --devices=2 --strategy=fsdp",
        "dpo --from=some/base --data=pairs.jsonl",
    ],
)
@pytest.mark.exhaustive
def test_no_weights_are_downloaded(zoo, published, flags):
    without = zoo("train", *flags.split(), *PLAN).json
    assert "model.safetensors" not in published.requests
    library.load("some/adapter")
    assert "model.safetensors" in published.requests
    assert zoo("train", *flags.split(), *PLAN).json == without
