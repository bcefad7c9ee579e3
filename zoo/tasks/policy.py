"""What the tasks share that move a language model away from a reference, its first weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo import lora
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.config.sections import TextData
from zoo.data.text.padding import Arrays
from zoo.data.text.prompts import PICTURES, Prompt
from zoo.data.text.sequences import IGNORED
from zoo.decoding.rounded import rounded_layers
from zoo.models.settings import DROPOUTS
from zoo.tasks.language import first_day, keep_day
from zoo.tasks.rows import Example, RowTask
from zoo.tasks.task import Batch, DatasetInfo, NamedModel, Query
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyData(TextData):
    #: A `.jinja` file, or a model, whose chat template replaces the model's own.
    chat_template: str = ""


class Reply(NamedTuple):
    tokens: NDArray[np.int32]  # With the prompt's.
    start: int  # Where the prompt ends. It is at least 1.


class Scored(NamedTuple):
    logps: Tensor  # Of each target, or 0 where there is none.
    penalty: Tensor | None  # Any router's loss.
    logits: Tensor  # [token, vocabulary], for logs. They are 0 where there is no target.

    def entropies(self) -> Tensor:
        shifted = self.logits - self.logits.amax(1, keepdim=True)
        mass = (odds := shifted.exp()).sum(1)
        return (mass.log() - (odds * shifted).sum(1) / mass).reshape(self.logps.shape)


class PolicyTask(RowTask[Example]):
    """It trains without dropout, whose noise would pass for a change from the reference."""

    kinds = ("decoder",)
    refused = PICTURES
    _first_text = ""  # Of the prompts that are not messages.
    _has_chats = False

    @classmethod
    def settle(cls, config: Any) -> Config:
        rates = {f"model.{name}": config.model.arguments.get(name) for name in DROPOUTS}
        for key, rate in {**rates, "finetune.lora_dropout": config.finetune.lora_dropout}.items():
            if rate:
                raise ZooError(f"{config.task.name} trains without dropout. Leave {key} out.")
        return super().settle(config)

    def frozen_models(self) -> Mapping[str, nn.Module | NamedModel]:
        """Under adapters the reference is there already."""
        finetune = self.config.finetune
        if not finetune.model:
            raise ZooError(f"{self.config.task.name} needs a trained model. Name one with --from.")
        return {} if finetune.lora_rank else {"reference": NamedModel(finetune.source, "fp32")}

    def dataset_info(self, download: bool) -> DatasetInfo:
        info, tokenizer = super().dataset_info(download), self.tokenizer
        is_for_chats = tokenizer.chat_template not in (None, PLAIN_TEMPLATE)
        forms = []
        if self._has_chats:
            whose = "the model's" if is_for_chats else "the plain"
            forms.append(f"messages, in {whose} chat template")
        if self._first_text:
            forms.append("texts, which the replies go straight on from, with no template added")
            if is_for_chats and not tokenizer.is_templated(self._first_text):
                log.warning(
                    "The model has a chat template, but prompts that are texts do not go through "
                    "it, as in trl. To train them as chats, give each as a list of messages, or "
                    "add a column named system with a system message."
                )
        return replace(info, details={"prompts": "; and ".join(forms), **info.details})

    def begin(self, model: nn.Module) -> None:
        model.eval()
        if self.config.train.dtype == "bf16" and "reference" in self.frozen:
            _round_blocks(self.frozen["reference"])

    def describe(self, folder: Path) -> None:
        super().describe(folder)
        keep_day(self.tokenizer, folder)

    def predict(self, model: nn.Module, query: Query) -> list[dict[str, float]]:
        raise ZooError("a language model has no classes to predict. Use `zoo generate`.")

    def encode(self, prompt: Prompt, reply: Any = None) -> list[int]:
        """The prompt, ready for a reply; or with one, which is text or messages as it is."""
        tokenizer = self.tokenizer
        if isinstance(prompt.content, str):
            self._first_text = self._first_text or prompt.content
            if reply is not None and tokenizer.without_end(reply) == reply:
                reply += tokenizer.spelling(tokenizer.end_token)
            return tokenizer.encode(prompt.content + (reply or ""))
        self._has_chats = True
        if tokenizer.chat_template is None:
            tokenizer.chat_template = PLAIN_TEMPLATE
        if not tokenizer.today and (day := tokenizer.template_date):
            tokenizer.today = first_day(self.home) or day
        if reply is None:
            return tokenizer.encode_chat(prompt.content, True, fit_tools=True, **prompt.variables)
        # As `sft` writes an answer, since a template may drop its reasoning.
        asked = [x | {"weight": 0} if x["role"] == "assistant" else x for x in prompt.content]
        return tokenizer.encode_chat_marked(asked + reply, **prompt.variables)[0]

    def reference_logps(self, model: nn.Module, batch: Batch, temperature: float = 1) -> Tensor:
        reference = self.frozen.get("reference", model)
        with engine.no_grad(), lora.disabled(model):
            return score_tokens(reference, batch, temperature).logps


def _round_blocks(model: Any) -> None:
    """Not the head, whose weight may be the embedding's too."""
    for name, layer in rounded_layers(model, engine.bfloat16).items():
        if name.startswith("blocks."):
            layer.weight.data = layer.weight.to(engine.bfloat16).realize()
    engine.empty_cache(model.device)


def pad_replies(replies: Sequence[Reply], length: int) -> Arrays:
    """Each is [reply, length]. A position's target is the next token, if that is the reply's."""
    tokens, real = np.zeros((2, len(replies), length), np.int32)
    targets = np.full_like(tokens, IGNORED)
    for row, (whole, start) in enumerate(replies):
        tokens[row, : len(whole)], real[row, : len(whole)] = whole, 1
        targets[row, start - 1 : len(whole) - 1] = whole[start:]
    return {"tokens": tokens, "targets": targets, "real": real}


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum() / counted.sum().clamp(min=1)


def score_tokens(model: nn.Module, batch: Batch, temperature: float = 1) -> Scored:
    hidden, targets = model.hidden(batch["tokens"]), batch["targets"].long()
    logits = model.logits(hidden.features).flatten(0, 1)
    if temperature != 1:
        logits = logits.float() / temperature
    losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
    # Masked as in the cross-entropy, so that the compiler still skips the prompts' logits.
    seen = engine.where(targets.reshape(-1, 1) != IGNORED, logits.detach(), 0).float()
    penalty = model.penalty(hidden, batch["real"] > 0)
    return Scored(-losses.float().reshape(targets.shape), penalty, seen)
