"""Finds a model by its name, and reads and writes the hub's folders and GGUF files."""

import functools
import os
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import engine
from zoo.aliases import ALIASES
from zoo.devices.placement import Placement
from zoo.errors import ZooError, suggest
from zoo.files.atomic import check_unused, new_folder
from zoo.files.json_file import read_object, write_object
from zoo.gguf import architectures, reading, vocabulary, writing
from zoo.gguf.file import GGUFFile, is_gguf
from zoo.models import (
    GPT2,
    Architecture,
    Bert,
    BertConfig,
    GPT2Config,
    HubModel,
    LanguageModel,
    Llama,
    LlamaConfig,
    ResNet,
    ResNetConfig,
    UNet3D,
    UNet3DConfig,
)
from zoo.quantize.models import discard, packed_matrices, planned_bytes
from zoo.tokenizer import Tokenizer
from zoo.weights import (
    INDEX_FILE,
    PICKLE_SUFFIXES,
    SINGLE_FILE,
    pickle_error,
    read_weights,
    shard_names,
    stored_shapes,
    write_weights,
)

LanguageConfig = GPT2Config | LlamaConfig
Vet = Callable[[Architecture], None]

# By config.json's model_type.
ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "gpt2": (GPT2Config, GPT2),
    "llama": (LlamaConfig, Llama),
    "bert": (BertConfig, Bert),
    "resnet": (ResNetConfig, ResNet),
    "unet3d": (UNet3DConfig, UNet3D),
}
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.txt",
    "preprocessor_config.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.txt")
_LOCAL_REMEDY = "give the path of a folder with config.json, the weights and tokenizer.json"


def resolve(
    name: str | os.PathLike[str], vet: Vet = lambda config: None, weights: bool = True
) -> Path:
    """The model's folder or GGUF file. A local one comes first; a hub model is downloaded once.

    `vet` sees the settings before any weights are downloaded, and may raise an error. Without
    `weights`, only the settings and the tokenizer are.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if is_gguf(path):
        if not os.path.isfile(path):
            raise ZooError(
                f"there is no file {name}. Give the path of a GGUF file on this machine."
            )
        return path
    if os.path.isfile(path):
        if path.suffix in PICKLE_SUFFIXES:
            raise pickle_error(path.parent, path.name)
        if path.name in (SINGLE_FILE, INDEX_FILE, "config.json"):
            return path.parent
        if path.suffix == ".safetensors":
            return (
                path.parent
                if (path.parent / "config.json").exists() and "-of-" in path.name
                else path
            )
        raise ZooError(f"{name} is a file. Instead, {_LOCAL_REMEDY}.")
    if isinstance(name, str):
        if name.lower() in ALIASES:
            return _download(ALIASES[name.lower()], vet, weights)
        is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
        if is_id and not name.startswith("runs/"):  # That is a mistyped run, and stays private.
            return _download(name, vet, weights)
    offer = "" if re.search(r"[/\\]", str(name)) else f" {suggest(str(name), ALIASES)}"
    raise ZooError(f"{name} is not a run folder, a model's folder, a hub id or an alias.{offer}")


def _download(repository: str, vet: Vet, weights: bool) -> Path:
    """A whole copy in the cache is used as it is: no wait for the network, and no new revision."""
    import huggingface_hub as client
    from huggingface_hub import errors

    copy = None
    try:
        cached = client.try_to_load_from_cache(repository, "config.json")  # It vets the name too.
        if isinstance(cached, str) and _is_whole(Path(cached).parent, weights):
            copy = Path(cached).parent
        if copy and not _may_lack_settings(copy):
            return copy
        return _fetch(repository, vet, weights)
    except errors.GatedRepoError as error:
        raise ZooError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN. The aliases in `zoo list` need no account."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ZooError(
            f"{repository} is neither a folder here nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise ZooError(
            f"{repository} lacks config.json or a file of its weights. Choose a model in "
            "transformers' format."
        ) from error
    except ZooError:
        raise
    except Exception as error:  # The client passes on the errors of whichever library it uses.
        if copy:
            return copy
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ZooError(
            f"cannot download {repository} ({cause}). Check the name, the network and the free "
            f"space, and try again; or {_LOCAL_REMEDY}."
        ) from error


def _fetch(repository: str, vet: Vet, with_weights: bool) -> Path:
    """The weights come last, so that a model which cannot be used costs no large download."""
    from huggingface_hub import HfApi, hf_hub_download, hf_hub_url

    # With no network this fails at once, where a download would keep trying for half a minute.
    HfApi().get_hf_file_metadata(url=hf_hub_url(repository, "config.json"))
    folder = Path(hf_hub_download(repository, "config.json")).parent
    vet(read_config(folder))
    files = set(HfApi().list_repo_files(repository, revision=folder.name))
    weights = SINGLE_FILE if SINGLE_FILE in files else INDEX_FILE
    if with_weights and weights not in files:
        if pickles := sorted(file for file in files if file.endswith(PICKLE_SUFFIXES)):
            raise pickle_error(repository, pickles[0])
        raise ZooError(f"{repository} has no {SINGLE_FILE}. Choose a model that has safetensors.")
    small = files.intersection(_SMALL_FILES)
    for file in sorted(small, key=lambda name: (name in _VOCABULARIES, name)):
        hf_hub_download(repository, file, revision=folder.name)  # `_is_whole` looks for the last.
    if not with_weights:
        return folder
    hf_hub_download(repository, weights, revision=folder.name)
    for file in shard_names(folder / weights) if weights == INDEX_FILE else ():
        hf_hub_download(repository, file, revision=folder.name)
    return folder


def _is_whole(folder: Path, with_weights: bool) -> bool:
    index = folder / INDEX_FILE
    weights = shard_names(index) if index.exists() else [SINGLE_FILE]
    table = read_object(folder / "config.json")
    if "architecture" in table or table.get("model_type") == "unet3d":
        last = ["config.json"]
    else:
        last = (
            ["preprocessor_config.json"]
            if table.get("model_type") == "resnet"
            else [*_VOCABULARIES]
        )
    has_weights = all((folder / file).exists() for file in weights * with_weights)
    return has_weights and any((folder / file).exists() for file in last)


def _may_lack_settings(folder: Path) -> bool:
    """The cache holds single files. The tokenizers library leaves out the one with the chat
    template and the special tokens, and only the hub can say if there is such a file."""
    return (folder / "tokenizer.json").exists() and not (folder / "tokenizer_config.json").exists()


def read_config(folder: Path) -> Architecture:
    if is_gguf(folder):
        return architectures.read_config(GGUFFile(folder))
    path = folder / "config.json"
    if not os.path.exists(path):
        return _config_from_weights(folder)
    table = read_object(path)
    kind = "resnet" if "architecture" in table else table.get("model_type")  # The first is timm's.
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ZooError(
            f"{path} has the model_type {reprlib.repr(kind)}. "
            f"Choose a model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    if table.get("quantization_config"):
        raise ZooError(f"{path} describes quantized weights. Choose the model's 16-bit original.")
    table["preprocessor"] = read_object(folder / "preprocessor_config.json", optional=True)
    try:
        config: Architecture = ARCHITECTURES[kind][0].from_hub(table)
    except ValueError as error:
        raise ZooError(f"{path}: {error}. Mend the file, or choose another model.") from error
    has_weights = any((folder / name).exists() for name in (SINGLE_FILE, INDEX_FILE))
    if isinstance(config, BertConfig) and has_weights and not (folder / "config.toml").exists():
        return config.with_shapes(stored_shapes(folder))
    return config


def _config_from_weights(folder: Path) -> ResNetConfig:
    """torchvision's ResNets come as a file alone."""
    if folder.is_file() or (folder / SINGLE_FILE).exists():
        with suppress(ValueError):
            shapes = stored_shapes(folder).items()
            return ResNetConfig.from_shapes({n.removeprefix("module."): each for n, each in shapes})
    if folder.is_file():
        raise ZooError(f"{folder} is a file, and not a ResNet's weights. Instead, {_LOCAL_REMEDY}.")
    if files := sorted(folder.glob("*.gguf")):
        raise ZooError(f"{folder} holds GGUF files. Name one of them, such as {files[0]}.")
    raise ZooError(
        f"{folder} is not a run folder or a model's folder: it has no config.toml and no "
        "config.json. Give the folder that `zoo train` or save_pretrained wrote."
    )


def model_name(config: Architecture) -> str:
    return str(dict(ARCHITECTURES.values())[type(config)].__name__)


def read_tokenizer(folder: Path, kind: type[Tokenizer] = Tokenizer) -> Tokenizer:
    if is_gguf(folder):
        return vocabulary.read_tokenizer(GGUFFile(folder))
    return kind.from_folder(folder)


def build_model(config: Architecture) -> HubModel:
    """With random weights, which cost nothing until a value is read."""
    model: HubModel = dict(ARCHITECTURES.values())[type(config)](config)
    return model


def count_weights(config: Architecture) -> int:
    return count_bytes(config, engine.float32) // 4


@functools.lru_cache(maxsize=16)
def count_bytes(config: Architecture, dtype: engine.dtype, quantize: str | None = None) -> int:
    """A language model is counted from one block, so that the largest is counted at once."""
    if not isinstance(config, LanguageConfig):
        other = outline(config)
        count: int = sum(each.numel() for each in other.parameters())
        discard(other)
        return count * engine.finfo(dtype).bits // 8
    model = outline(replace(config, layers=1))
    sizes = planned_bytes(model, dtype, quantize)
    discard(model)
    return sum(size * (config.layers if "blocks." in name else 1) for name, size in sizes.items())


def check_room(
    config: Architecture,
    device: Any,
    dtype: engine.dtype,
    quantize: str | None = None,
    size: int | None = None,
) -> None:
    """Asked first, because a host agrees to more memory than it has and later kills the process.

    `size` is the weights' bytes, if they do not follow from `dtype` and `quantize`.
    """
    if quantize and not isinstance(config, LanguageConfig):
        raise ZooError(f"a {model_name(config)} is no language model, so leave out --quantize.")
    placement, count = Placement.of(device), count_weights(config)
    size, (free, total) = size or count_bytes(config, dtype, quantize), placement.memory()
    free, total = free * placement.weight_parts, total * placement.weight_parts
    if size <= free:
        return
    remedies = ["--dtype bf16 to halve that"] if size > 3 * count else []
    if size > count and isinstance(config, LanguageConfig):
        remedies.append(
            f"--quantize int4 for {count_bytes(config, dtype, 'int4') / 2**30:,.1f} GiB"
        )
    remedy = f"Pass {' or '.join(remedies)}, or choose" if remedies else "Choose"
    raise ZooError(
        f"the model's {count:,} weights take {size / 2**30:,.1f} GiB, and {placement.title} has "
        f"{free / 2**30:,.1f} of {total / 2**30:,.1f} GiB free. {remedy} a smaller model or "
        "a --device with more free memory."
    )


def read_model(
    folder: str | os.PathLike[str],
    device: Any = None,
    dtype: engine.dtype | None = None,
    quantize: str | None = None,
) -> Any:
    """The model of a folder in the hub's format or of a GGUF file, in eval mode.

    It computes in float32 unless told otherwise.
    """
    folder, working = Path(folder), dtype or engine.float32
    placement = Placement.of(device)
    file = GGUFFile(folder) if is_gguf(folder) else None
    config = architectures.read_config(file) if file else read_config(folder)
    engine.empty_cache(placement.device)
    size = reading.stored_bytes(file, dtype) if file and not quantize else None
    check_room(config, placement, working, quantize, size)
    model = outline(config)
    if file:
        reading.read_weights(model, file, placement, dtype, quantize)
    else:
        read_weights(model, folder, placement, working, quantize)
    return model.eval()


def outline(config: Architecture) -> Any:
    """A model whose random weights will not be used, and so take none of the caller's numbers."""
    random_state, model = engine.get_rng_state(), build_model(config)
    engine.set_rng_state(random_state)
    return model


def write_description(
    config: Architecture,
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: engine.dtype = engine.float32,
) -> None:
    """All of a hub folder but the weights."""
    precision = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).rpartition(".")[2])
    if tokenizer:
        tokenizer.save(folder)
    tokens = tokenizer.hub_token_ids() if tokenizer else {}
    write_object(folder / "config.json", config.to_hub() | tokens | precision)


def check_destination(path: Path) -> None:
    if is_gguf(path) and os.path.lexists(path):
        raise ZooError(f"{path} already exists. Choose another --out.")
    check_unused(path)


def write_model(
    model: HubModel, tokenizer: Tokenizer | None, folder: str | os.PathLike[str]
) -> None:
    """Makes a folder that transformers or timm loads, or a GGUF file if the name ends in .gguf. It
    appears whole or not at all, and only where there is nothing to lose."""
    if packed_matrices(model):
        raise ZooError("a quantized model cannot be written as it is. Use `zoo export`.")
    check_destination(Path(folder))
    if is_gguf(Path(folder)):
        if not (tokenizer and isinstance(model, LanguageModel)):
            raise ZooError("only GPT-2 and Llama are written as GGUF. Pass --out with a folder.")
        writing.write_model(model, tokenizer, Path(folder))
        return
    with new_folder(Path(folder)) as scratch:
        write_description(model.config, tokenizer, scratch, next(model.parameters()).dtype)
        write_weights(model, scratch)
