"""What the tasks and commands may ask of a model that reads a whole text at once, and the heads
that all such models share."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ContextError
from zoo.models.activations import ACTIVATIONS, check_activation
from zoo.models.base import Model, Settings
from zoo.models.labels import read_class_names, write_class_names
from zoo.models.settings import (
    COMMON_VARIANTS,
    TIED,
    Shapes,
    check_settings,
    read_settings,
    refuse_variants,
    write_settings,
)

GUESSED_SHARE = 0.15  # of a text's tokens, in pretraining
INITIAL_DEVIATION = 0.02


@dataclass(frozen=True)
class Head:
    layer: str  # the model's attribute
    ending: str  # of transformers' class
    problem_type: str | None = None

    @property
    def has_labels(self) -> bool:
        return self.layer == "classes"

    @property
    def reads_whole_text(self) -> bool:
        return self.ending == "ForSequenceClassification"


HEADS = {
    "tokens": Head("tokens", "ForMaskedLM"),
    "classes": Head("classes", "ForSequenceClassification", "single_label_classification"),
    "multilabel": Head("classes", "ForSequenceClassification", "multi_label_classification"),
    "scores": Head("classes", "ForSequenceClassification", "regression"),
    "tags": Head("classes", "ForTokenClassification"),
    "spans": Head("spans", "ForQuestionAnswering"),
    "none": Head("", "Model"),
}
_PROBLEMS = {head.problem_type: name for name, head in HEADS.items() if head.problem_type}


@dataclass(frozen=True)
class EncoderSettings(Settings):
    """The defaults are BERT's."""

    vocabulary: int = 30522
    context: int = 512
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int = 3072
    segments: int = 2  # how many texts a sequence may join
    norm_epsilon: float = 1e-12
    dropout: float = 0.1  # of the embeddings and of each branch's output
    attention_dropout: float = 0.0  # of the attention weights
    classifier_dropout: float | None = None  # of what a classifier reads; None is as `dropout`
    head: str = "tokens"  # one of HEADS
    labels: tuple[str, ...] = ()  # the names of a classifier's outputs
    pooler: bool = False  # whether it is kept, for a later classifier, by a head that needs none
    activation: str = "gelu"

    MODEL_TYPE: ClassVar[str]
    CLASS_NAME: ClassVar[str]  # how the names of transformers' classes begin
    KEYS: ClassVar[dict[str, str]]  # config.json's key for each setting
    HUB_DEFAULTS: ClassVar[dict[str, Any]] = {"attention_dropout": 0.1}  # where they are not ours
    VARIANTS: ClassVar[dict[str, tuple[Any, ...]]] = {
        **COMMON_VARIANTS,
        **dict.fromkeys(("is_causal", "is_decoder", "add_cross_attention"), (False,)),
        "position_embedding_type": ("absolute",),
        "problem_type": tuple(_PROBLEMS),
    }
    MASKED_WORDS_LAYER: ClassVar[str]  # a part of the stored names of that head

    def __post_init__(self) -> None:
        check_settings(self, self.KEYS)
        check_activation(self.activation, self.KEYS["activation"])
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.head not in HEADS:
            raise ValueError(f"head must be one of {', '.join(HEADS)}, not {self.head!r}")
        least = 2 if self.head in ("classes", "tags") else 1
        if HEADS[self.head].has_labels and len(self.labels) < least:
            raise ValueError(f"a head for {self.head} needs at least {least} labels (id2label)")

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        refuse_variants(table, cls.VARIANTS)
        head = cls._read_head(table.get("architectures") or [f"{cls.CLASS_NAME}ForMaskedLM"])
        if head == "tokens":
            refuse_variants(table, {TIED: (True,)})
        labels = read_class_names(table) if HEADS[head].has_labels else ()
        if HEADS[head].reads_whole_text:
            usual = "scores" if len(labels) == 1 else "classes"
            head = _PROBLEMS.get(table.get("problem_type") or "", usual)
        return cls(**cls._read_backbone(table), head=head, labels=labels)

    @classmethod
    def _read_head(cls, given: Any) -> str:
        classes = {cls.CLASS_NAME + head.ending: name for name, head in reversed(HEADS.items())}
        if given == [f"{cls.CLASS_NAME}ForPreTraining"]:
            return "tokens"
        if given not in ([name] for name in classes):
            wanted = ", ".join(sorted(classes))
            raise ValueError(f"architectures is {reprlib.repr(given)}, and not one of {wanted}")
        return classes[given[0]]

    @classmethod
    def _read_backbone(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        return cls.HUB_DEFAULTS | read_settings(table, cls.KEYS)

    def to_hub(self) -> dict[str, Any]:
        head = HEADS[self.head]
        return {
            "model_type": self.MODEL_TYPE,
            "architectures": [self.CLASS_NAME + head.ending],
            **write_settings(self, self.KEYS),
            **write_class_names(self.labels),
            **({"problem_type": head.problem_type} if head.problem_type else {}),
        }

    def with_shapes(self, shapes: Shapes) -> Self:
        """Embedders often name the class of the masked-words model that they were made from."""
        pooler = any(name.endswith("pooler.dense.weight") for name in shapes)
        lacks_head = self.head == "tokens" and not any(self.MASKED_WORDS_LAYER in n for n in shapes)
        return replace(self, pooler=pooler, head="none" if lacks_head else self.head)

    def with_head(self, head: str, labels: tuple[str, ...] = ()) -> Self:
        """The same backbone, with only what this head needs."""
        return replace(self, head=head, labels=labels, pooler=False)

    @property
    def has_head(self) -> bool:
        return self.head != "none"

    @property
    def neck(self) -> str:
        """The layer between the backbone and the head's outputs, if it has one."""
        return "summary" if HEADS[self.head].reads_whole_text else ""

    @property
    def head_dropout(self) -> float:
        """Of what the head's last layer reads."""
        if not HEADS[self.head].has_labels:
            return 0.0
        return self.dropout if self.classifier_dropout is None else self.classifier_dropout

    def layers_unlike(self, source: Self) -> tuple[str, ...]:
        is_kept = (self.head, self.labels) == (source.head, source.labels)
        has_neck = self.neck == source.neck or (self.neck == "pooler" and source.pooler)
        layers = "" if is_kept else HEADS[self.head].layer, "" if has_neck else self.neck
        return tuple(filter(None, layers))


class Encoder(Model):
    """Maps token ids [batch, time] to what its head gives.

    | tokens                      | logits [batch, time, vocabulary]                      |
    | classes, multilabel, scores | [batch, labels]                                       |
    | tags                        | logits [batch, time, labels]                          |
    | spans                       | logits [batch, time, 2], of an answer's start and end |
    | none                        | features [batch, time, width]                         |
    """

    kind = "encoder"
    embedding: nn.Embedding

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """`mask` [batch, time] is 0 or false on padding, and `segments` is 1 on a second text.

        With `chosen` [batch, count], the head sees only those positions of each row.
        """
        x = self.encode(tokens, mask, segments)
        if chosen is not None:
            x = x[engine.arange(len(x), device=x.device)[:, None], chosen]
        if not (layer := HEADS[self.config.head].layer):
            return x
        x = self._through_neck(x, mask)
        if layer == "tokens":
            return self.tokens(x, self.embedding.weight)
        return self.get_submodule(layer)(self.head_dropout(x))

    def encode(
        self, tokens: Tensor, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """The last block's features [batch, time, width]."""
        raise NotImplementedError

    @property
    def head_layers(self) -> tuple[str, ...]:
        """Those that train whole over a frozen backbone. The masked words' are tied to that."""
        layers = HEADS[self.config.head].layer, self.config.neck
        return () if self.config.head == "tokens" else tuple(filter(None, layers))

    def example(self, length: int) -> tuple[Tensor | None, ...]:
        tokens = engine.zeros(1, length, dtype=engine.int64, device=self.device)
        guessed = tokens[:, : max(int(GUESSED_SHARE * length), 1)]
        return tokens, None, None, guessed if self.config.head == "tokens" else None

    def _through_neck(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """From the features to what the head's last layer reads."""
        raise NotImplementedError

    def _finish(self, masked_words: Callable[[], nn.Module]) -> None:
        """Adds the head's last layer, and draws all the weights."""
        config = self.config
        self.head_dropout = nn.Dropout(config.head_dropout)
        if config.head == "tokens":
            self.tokens = masked_words()
        elif layer := HEADS[config.head].layer:
            outputs = len(config.labels) if layer == "classes" else 2
            self.add_module(layer, nn.Linear(config.width, outputs))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=INITIAL_DEVIATION)

    def _visible(self, tokens: Tensor, mask: Tensor | None) -> Tensor | None:
        """Checks the length, and gives the mask as attention takes it."""
        if (length := tokens.shape[1]) > self.config.context:
            raise ContextError(
                f"{length:,} tokens are beyond the model's context of {self.config.context:,}. "
                "Shorten the text."
            )
        return None if mask is None else mask.bool()[:, None, None, :]


class Transform(nn.Module):
    """What comes before the masked words' scores."""

    def __init__(
        self, config: EncoderSettings, activation: str, bias: bool = True, norm_bias: bool = True
    ) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.width, bias=bias)
        self.activation = ACTIVATIONS[activation]
        self.norm = nn.LayerNorm(config.width, config.norm_epsilon, bias=norm_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class TiedScores(nn.Module):
    """Scores each token of the vocabulary against its own embedding."""

    def __init__(self, vocabulary: int, bias: bool = True) -> None:
        super().__init__()
        self.register_parameter("bias", nn.Parameter(engine.zeros(vocabulary)) if bias else None)

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return F.linear(x, embeddings, self.bias)
