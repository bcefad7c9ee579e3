"""Finds a model by its name, and reads and writes the hub's folders and GGUF files."""

# No __all__, which would make these names public.
# ruff: noqa: F401
from zoo.hub.architectures import build_model, model_name, outline, read_config
from zoo.hub.download import Vet
from zoo.hub.memory import check_room, count_bytes, count_weights
from zoo.hub.names import resolve, run_around
from zoo.hub.origins import read_origin
from zoo.hub.reading import read_model, read_tokenizer, stored_dtype
from zoo.hub.writing import check_destination, describe_run, write_model
