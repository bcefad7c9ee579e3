"""`zoo generate` and `zoo chat`."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from zoo.base.errors import ContextError, ZooError
from zoo.cli.console import print_json
from zoo.cli.loading import Loading
from zoo.data.sources.mapping import with_line_breaks
from zoo.decoding.defaults import Defaults
from zoo.decoding.sampling import Sampling
from zoo.files.text import decode_text
from zoo.generate import Decoder, Generation
from zoo.loading.drafts import load_draft
from zoo.models.decoders.interface import LanguageModel

Messages = list[dict[str, str]]

DEFAULT_TOKENS, DEFAULT_TEMPERATURE = 256, 0.8  # where the checkpoint names none
MAX_PROMPT_BYTES = 2**24

# A model's text could otherwise steer the terminal: all control codes but tab and new line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplingFlags:
    """None is a flag that was not given."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    model_defaults: bool
    stops: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not all(self.stops):
            raise ZooError("--stop is empty. Give it the text to stop at.")
        self._over(Defaults())  # A bad value fails before the model is loaded.

    def resolve(self, model: LanguageModel) -> Defaults:
        if self.model_defaults:
            return self._over(Defaults.of(model, DEFAULT_TEMPERATURE))
        return self._over(Defaults(Sampling(DEFAULT_TEMPERATURE)))

    def _over(self, defaults: Defaults) -> Defaults:
        given = asdict(self) | {"model_defaults": None, "stops": None}
        stops = (*defaults.stops, *map(with_line_breaks, self.stops))
        return replace(defaults, sampling=defaults.sampling_with(**given), stops=stops)


def generate_command(
    loading: Loading,
    prompt: str,
    opening: Messages | None,
    max_tokens: int | None,
    flags: SamplingFlags,
    as_json: bool,
) -> None:
    """With an `opening`, even an empty one, the prompt is the next message of a chat."""
    if prompt == "-":
        prompt = _read_prompt()
    model, tokenizer = loading.load()
    settings = flags.resolve(model)
    decoder = Decoder(model, tokenizer, load_draft(loading.draft, model, tokenizer))
    if opening is not None:
        tokens = tokenizer.encode_chat([*opening, {"role": "user", "content": prompt}])
    else:  # With no start token, a text begins where another has ended.
        tokens = tokenizer.encode(prompt) or [tokenizer.end_token]
    max_tokens = max_tokens or decoder.fit(tokens, settings.max_tokens or DEFAULT_TOKENS)
    stops = settings.stops + (() if opening is None else tokenizer.stop_texts)
    generation = decoder.generate(tokens, max_tokens, settings.sampling, stops)
    if not as_json:
        _stream(generation)
        if generation.finish_reason == "length":
            log.info("Stopped at the limit of %d tokens.", len(generation.tokens))
        return
    text = "".join(generation)
    first, *later = generation.seconds
    print_json(
        {
            "text": text,
            "tokens": generation.tokens,
            "prompt_tokens": len(tokens),
            "finish_reason": generation.finish_reason,
            "first_token_seconds": first,
            "tokens_per_second": len(later) / sum(later) if later else None,
        }
    )


def chat_command(
    loading: Loading,
    opening: Messages,
    max_tokens: int | None,
    flags: SamplingFlags,
) -> None:
    model, tokenizer = loading.load()
    settings = flags.resolve(model)
    stops = settings.stops + tokenizer.stop_texts
    tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}])  # Fail before typing.
    guesser = load_draft(loading.draft, model, tokenizer)
    decoder, messages = Decoder(model, tokenizer, guesser), list(opening)
    for line in _read_turns():
        if line == "/reset":
            messages = list(opening)
            continue
        question, pieces = {"role": "user", "content": line}, list[str]()
        try:
            tokens = tokenizer.encode_chat([*messages, question])
            count = decoder.fit(tokens, max_tokens or settings.max_tokens)
            generation = decoder.generate(tokens, count, settings.sampling, stops)
            _stream(generation, pieces)
            if generation.finish_reason == "length":
                log.info("Stopped at the limit of %d tokens.", len(generation.tokens))
        except ContextError as error:
            if not sys.stdin.isatty():
                raise
            log.error("%s Or type /reset to start again.", error)
            continue
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            decoder = Decoder(model, tokenizer, guesser)  # The cache may be half written.
        messages += [question, {"role": "assistant", "content": "".join(pieces)}]


def _stream(generation: Generation, pieces: list[str] | None = None) -> None:
    """Prints the text as it comes, and keeps in `pieces` what came before any interruption."""
    shown, pieces = sys.stdout.isatty(), [] if pieces is None else pieces
    try:
        for piece in generation:
            pieces.append(piece)
            print(_CONTROL.sub("", piece) if shown else piece, end="", flush=True)
    finally:
        if pieces or generation.finish_reason:
            print(flush=True)


def _read_prompt() -> str:
    content = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(content) > MAX_PROMPT_BYTES:
        raise ZooError(f"the prompt is over the limit of {MAX_PROMPT_BYTES:,} bytes. Shorten it.")
    return decode_text(content, "standard input")


def _read_turns() -> Iterator[str]:
    """Each line that is not blank, up to /exit or the end of the input."""
    prompt = ""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        log.info("Ctrl-C stops a reply, /reset starts again, and /exit or Ctrl-D ends.")
        prompt = "> "
    while True:
        try:
            line = input(prompt).lstrip("\ufeff").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise ZooError("standard input is not UTF-8 text. Give it as UTF-8.") from error
        if line == "/exit":
            return
        if line:
            yield line
