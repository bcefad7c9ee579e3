"""Finds a model by its name, and reads and writes the hub's folders and GGUF files."""

# No __all__, which would make these names public.
# ruff: noqa: F401
from zoo.hub.adapter_writing import write_adapter
from zoo.hub.adapters import base_packing, holds_adapter, read_adapter, read_config, resolve
from zoo.hub.architectures import build_model, keeping_random_state, model_name, outline
from zoo.hub.download import Vet, leaving_weights
from zoo.hub.inputs import read_inputs
from zoo.hub.memory import check_room, count_bytes, count_weights
from zoo.hub.names import run_around
from zoo.hub.reading import read_model, read_origin, read_tokenizer, stored_dtype
from zoo.hub.writing import check_destination, describe_run, write_model
