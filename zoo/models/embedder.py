"""One vector for a text, made as sentence-transformers' files say (Reimers and Gurevych, 2019)."""

import io
import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.models.base import Model
from zoo.models.encoders.interface import Encoder
from zoo.models.origin import Origin, origin_of
from zoo.models.settings import as_table, refuse_variants


def _total(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights[:, :, None]).sum(1)


def _mean(x: Tensor, weights: Tensor) -> Tensor:
    return _total(x, weights) / weights.sum(1, keepdim=True).clamp(min=1)


# Each takes features [batch, time, width], and a mask [batch, time] of ones and zeros.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask: _total(x, mask * (mask.cumsum(1) == 1)),
    "max": lambda x, mask: x.masked_fill(mask[:, :, None] == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda x, mask: _mean(x, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda x, mask: _mean(x, mask * engine.ones_like(mask).cumsum(1)),
    "lasttoken": lambda x, mask: _total(x, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}
_SWITCHES = {  # Older files have one for each pooling.
    **{"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"},
    **{"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean": "weightedmean_tokens"},
    "lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity, "ReLU": nn.ReLU, "GELU": nn.GELU}
_OF_THE_SENTENCE = dict.fromkeys(
    ("module_input_name", "module_output_name"), ("sentence_embedding",)
)
# Older versions named the file after the family. Of several, the last here holds.
_TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json" for family in ("xlm-roberta", "distilbert", "roberta", "bert")
)
_VARIANTS: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction",),
    **dict.fromkeys(("config_args", "config_kwargs", "processing_kwargs"), ({},)),
    **dict.fromkeys(("query_length", "document_length", "query_expansion"), ()),
}
# Of its arguments, the one that is honoured, and those that change no token.
_OF_THE_TOKENIZER = {
    "model_max_length",
    "pad_token",
    "padding_side",
    "trust_remote_code",
    "use_fast",
}


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class Embedder(nn.Module):
    """Maps token ids [batch, time], padded on the right, to vectors [batch, size].

    A model that came with no modules.json gives the mean of its tokens' features, or if it is a
    language model those of the last.
    """

    def __init__(self, model: Model, origin: Origin | None = None) -> None:
        super().__init__()
        self.model, self.steps = model, nn.Sequential()
        self.poolings = ["mean" if isinstance(model, Encoder) else "lasttoken"]
        self.includes_prompt, self.lowercases = True, False
        self.context: int | None = None  # in tokens, if the files give a limit
        self.size: int | None = None  # The vectors may be cut to this.
        self.prompts: Mapping[str, str] = {}  # by name
        self.default_prompt = ""
        self._files = (origin := origin or origin_of(model)).files
        try:
            if "modules.json" in self._files:
                self._read_modules()
                self._read_settings()
        except ValueError as error:
            raise ZooError(
                f"among sentence-transformers' files in {origin.path}, {error}. Choose another "
                "model."
            ) from error

    @property
    def normalizes(self) -> bool:
        return len(self.steps) > 0 and isinstance(self.steps[-1], Normalize)

    def forward(self, tokens: Tensor, mask: Tensor, pooled: Tensor | None = None) -> Tensor:
        """`pooled` is another mask, which may leave a prompt out of the pooling."""
        model = self.model
        x = model.encode(tokens, mask) if isinstance(model, Encoder) else model.features(tokens)
        weights = (mask if pooled is None else pooled).float()
        vectors = engine.cat([POOLINGS[name](x.float(), weights) for name in self.poolings], dim=1)
        return self.steps(vectors)[:, : self.size]

    def _read_modules(self) -> None:
        listed = self._json("modules.json", list)
        if not all(isinstance(each, dict) for each in listed):
            raise ValueError("modules.json must list objects")
        modules = [(str(m.get("type")).rpartition(".")[2], m.get("path", "")) for m in listed]
        kinds = [kind for kind, _ in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
            raise ValueError(
                f"modules.json has {reprlib.repr(kinds)}, and only a Transformer and a Pooling "
                "with any Dense and Normalize after them are supported"
            )
        self._read_pooling(self._json(f"{modules[1][1]}/config.json", dict))
        width = self.model.config.width * len(self.poolings)
        for kind, path in modules[2:]:
            if kind == "Normalize":
                self.steps.append(Normalize())
            else:
                self.steps.append(layers := self._read_dense(path, width))
                width = len(layers[0].weight)

    def _read_pooling(self, table: Mapping[str, Any]) -> None:
        older = [name for name, key in _SWITCHES.items() if table.get(f"pooling_mode_{key}")]
        given = table.get("pooling_mode") or older or "mean"
        self.poolings = given if isinstance(given, list) else [given]
        for each in self.poolings:
            refuse_variants({"pooling_mode": each or ""}, {"pooling_mode": tuple(POOLINGS)})
        self.includes_prompt = bool(table.get("include_prompt", True))

    def _read_dense(self, path: str, inputs: int) -> nn.Sequential:
        table, file = self._json(f"{path}/config.json", dict), f"{path}/model.safetensors"
        if file not in self._files and (older := f"{path}/pytorch_model.bin") in self._files:
            file = older
        activation = str(table.get("activation_function", "Tanh")).rpartition(".")[2]
        variants = {"activation_function": tuple(_DENSE_ACTIVATIONS), "use_residual": (False,)}
        refuse_variants({**table, "activation_function": activation}, variants | _OF_THE_SENTENCE)
        try:
            stored = engine.load(io.BytesIO(self._file(file)))
            outputs = len(stored["linear.weight"])
            layer = nn.Linear(inputs, outputs, "linear.bias" in stored, device=self.model.device)
            layer.load_state_dict({name.removeprefix("linear."): x for name, x in stored.items()})
        except (engine.EngineError, KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{file} is not a dense layer of {inputs} inputs") from error
        return nn.Sequential(layer, _DENSE_ACTIVATIONS[activation]())

    def _read_settings(self) -> None:
        table: dict[str, Any] = {}
        for name in (*_TRANSFORMER_FILES, "config_sentence_transformers.json"):
            table |= self._json(name, dict) if name in self._files else {}
        refuse_variants(table, _VARIANTS)
        tokenizing = as_table(table, "tokenizer_args") or as_table(table, "processor_kwargs")
        refuse_variants(tokenizing, dict.fromkeys(tokenizing.keys() - _OF_THE_TOKENIZER, ()))
        if "message" in as_table(table, "modality_config"):
            raise ValueError("modality_config has 'message', and no chat template is applied here")
        self.context = _count(tokenizing, "model_max_length") or _count(table, "max_seq_length")
        self.size = _count(table, "truncate_dim")
        self.lowercases = bool(table.get("do_lower_case"))
        self.prompts = {name: str(text or "") for name, text in as_table(table, "prompts").items()}
        refuse_variants(table, {"default_prompt_name": tuple(self.prompts)})
        self.default_prompt = self.prompts.get(table.get("default_prompt_name") or "", "")

    def _file(self, name: str) -> bytes:
        if name not in self._files:
            raise ValueError(f"{name} is missing")
        return self._files[name]

    def _json(self, name: str, kind: type) -> Any:
        content = self._file(name)
        try:
            value = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON") from error
        if not isinstance(value, kind):
            raise ValueError(f"{name} must hold a JSON {'list' if kind is list else 'object'}")
        return value


def is_embedding_file(name: str) -> bool:
    """Whether that side file is one of sentence-transformers'."""
    own = "modules.json", "config_sentence_transformers.json", *_TRANSFORMER_FILES
    return name in own or bool(re.match(r"\d+_\w+/", name))


def pooling_files(width: int, name: str) -> dict[str, bytes]:
    """Those by which sentence-transformers pools a model's tokens in the way of that name."""
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    switches = {f"pooling_mode_{_SWITCHES[each]}": each == name for each in ("mean", name)}
    pooling = {"word_embedding_dimension": width, **switches}
    tables = {"modules.json": modules, "1_Pooling/config.json": pooling}
    return {name: json.dumps(table, indent=2).encode() for name, table in tables.items()}


def _count(table: Mapping[str, Any], key: str) -> int | None:
    if (value := table.get(key)) is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{key} must be a whole number above 0, not {reprlib.repr(value)}")
    return value
