"""`zoo generate` and `zoo chat`."""

from typing import Annotated

from typer import Argument, Option

from zoo.cli.commands.options import (
    Device,
    Devices,
    Draft,
    Dtype,
    Json,
    MinP,
    Model,
    ModelDefaults,
    Quantize,
    RepetitionPenalty,
    SampleSeed,
    Stops,
    System,
    Temperature,
    TopK,
    TopP,
)


def generate(
    model: Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="The text to continue, or - for standard input.")
    ],
    as_chat: Annotated[
        bool, Option("--chat", help="Answer the prompt as a message, by the chat template.")
    ] = False,
    system: System = None,
    max_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most new tokens. Default: the model's, or 256."),
    ] = None,
    stops: Stops = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: SampleSeed = None,
    model_defaults: ModelDefaults = True,
    dtype: Dtype = None,
    quantize: Quantize = None,
    draft: Draft = None,
    device: Device = None,
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Continue a text with a language model.

    zoo generate gpt2 "Once upon a time"
    zoo generate smollm2 "Why is the sky blue?" --chat
    """
    from zoo.cli.generating import SamplingFlags, generate_command
    from zoo.cli.loading import Loading

    sampling = SamplingFlags(
        temperature, top_k, top_p, min_p, repetition_penalty, seed, model_defaults, stops or ()
    )
    opening = _opening(system) if as_chat or system is not None else None
    loading = Loading(model, device, devices, dtype, quantize, draft)
    generate_command(loading, prompt, opening, max_tokens, sampling, as_json)


def chat(
    model: Model,
    system: System = None,
    max_tokens: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="The most tokens in a reply. Default: the model's, or all."
        ),
    ] = None,
    stops: Stops = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: SampleSeed = None,
    model_defaults: ModelDefaults = True,
    dtype: Dtype = None,
    quantize: Quantize = None,
    draft: Draft = None,
    device: Device = None,
    devices: Devices = None,
) -> None:
    """Talk with a language model, a line a message.

    zoo chat smollm2 --system "Answer briefly." --quantize int4
    """
    from zoo.cli.generating import SamplingFlags, chat_command
    from zoo.cli.loading import Loading

    sampling = SamplingFlags(
        temperature, top_k, top_p, min_p, repetition_penalty, seed, model_defaults, stops or ()
    )
    loading = Loading(model, device, devices, dtype, quantize, draft)
    chat_command(loading, _opening(system), max_tokens, sampling)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
