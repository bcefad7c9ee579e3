"""Text for people to read: an example of the data, and what a model writes."""

from dataclasses import dataclass
from itertools import groupby, islice
from typing import Annotated, Any

import numpy as np

from zoo.config.sections import EvalConfig, Positive, TrainConfig
from zoo.config.values import Range
from zoo.data.text.sequences import Stored, token_ids
from zoo.data.text.splits import Split
from zoo.decoding.sampling import Sampling
from zoo.devices.hardware import precision
from zoo.generate import Decoder
from zoo.tokenizer import Tokenizer

TRAINED_MARKS = "⟦", "⟧"
TEMPERATURE = 0.8
SHOWN_TEXT_TOKENS = 128
PROMPT_TOKENS = 16  # Of a text, that a sample continues.
SEARCHED_PACKS = 50  # For chats with short prompts.


@dataclass(frozen=True)
class SampleEval(EvalConfig):
    #: Samples in the report.
    samples: Annotated[int, Range(0, 50)] = 3
    #: Their length.
    sample_tokens: Positive = 120
    #: What they continue, in place of validation data.
    prompts: tuple[str, ...] = ()

    RESUMABLE = ("samples", "sample_tokens", "prompts")


def first_example(split: Split, tokenizer: Tokenizer) -> str:
    """A short chat or the text's start, with the tokens that are trained on between marks."""
    if split.corpus.chats:
        stored = _short_chats(split)[0]
    else:
        stored = split.sequences.parts(0)[0][:SHOWN_TEXT_TOKENS]
    trained = [index > 0 and token >= 0 for index, token in enumerate(stored.tolist())]
    return marked_text(token_ids(stored).tolist(), trained, tokenizer)


def marked_text(tokens: list[int], trained: list[bool], tokenizer: Tokenizer) -> str:
    text, decoded, end = "", "", 0
    for marked, run in groupby(trained):  # A prefix is decoded, as a token may depend on the last.
        end += len(list(run))
        longer = tokenizer.decode(tokens[:end]).rstrip("\ufffd")
        piece, decoded = longer[len(decoded) :], longer
        text += piece.join(TRAINED_MARKS) if marked else piece
    return text


def draw_samples(
    model: Any, tokenizer: Tokenizer, split: Split, settings: SampleEval, train: TrainConfig
) -> list[tuple[str, str]]:
    """Prompts, from the config or else from the split, each with the model's continuation."""
    samples: list[tuple[str, str]] = []
    decoder = Decoder(model, tokenizer)
    for prompt in islice(_prompts(tokenizer, split, settings.prompts), settings.samples):
        prompt = prompt[-max(model.config.context // 2, 1) :]
        length = min(settings.sample_tokens, model.config.context - len(prompt))
        if prompt and length:
            seed = train.seed ^ len(samples)  # Equal seeds would make the samples begin alike.
            with precision(train.device, train.dtype):
                pieces = decoder.generate(prompt, length, Sampling(TEMPERATURE, seed=seed))
                samples.append((tokenizer.decode(prompt), "".join(pieces)))
    return samples


def _prompts(tokenizer: Tokenizer, split: Split, given: tuple[str, ...]) -> list[list[int]]:
    if split.corpus.chats:
        asked = [
            tokenizer.encode(text)
            if split.corpus.joined
            else tokenizer.encode_chat([{"role": "user", "content": text}])
            for text in given
        ]
        held = (chat[: np.argmax(chat >= 0)] for chat in _short_chats(split))
        return asked or [token_ids(prompt).tolist() for prompt in held]
    windows = range(min(len(split.sequences), SEARCHED_PACKS))
    starts = (max(split.sequences.parts(index), key=len)[:PROMPT_TOKENS] for index in windows)
    return tokenizer.encode_batch(given) or [token_ids(start).tolist() for start in starts]


def _short_chats(split: Split) -> list[Stored]:
    packs = range(min(len(split.sequences), SEARCHED_PACKS))
    return sorted((chat for index in packs for chat in split.sequences.parts(index)), key=len)
