"""One sequence's tokens per second: against the memory's bandwidth, and beside llama.cpp's."""

import json
import random
import statistics
import subprocess
import time

import torch

import engine
from benchmarks.decode_models import language_model
from benchmarks.kernels import COPY_BYTES, print_slowest_kernels
from benchmarks.race import Contender, Options, race
from benchmarks.tables import duration, print_table, verdict
from zoo.base.errors import ZooError
from zoo.decoding.capacity import Capacity, chunking, pages_for
from zoo.decoding.continuation import Continuation
from zoo.decoding.runner import Runner
from zoo.decoding.sampling import Chooser, Sampling
from zoo.decoding.scheduler import Scheduler
from zoo.models.decoders.interface import LanguageModel

PROMPT_TOKENS, NEW_TOKENS = 512, 128  # as llama-bench's defaults
CHECKED_TOKENS = 16
TOLERANCE = 2e-2  # for 16-bit and quantized arithmetic

_random = random.Random(0)


def decode(options: Options) -> bool:
    name = options.model or ("8b" if options.on_gpu else "135m")
    if options.llama_bench and not name.lower().endswith(".gguf"):
        raise ZooError("--llama-bench needs --model to be a GGUF file, which both then run.")
    model, tokenizer = language_model(name, options.device, options.dtype, options.quantize)
    before = options.prompt_tokens or 1  # the decoded tokens
    context = min(max(2 * PROMPT_TOKENS, before + NEW_TOKENS), model.config.context)
    capacity = Capacity(context, pages_for(context), 1, *chunking(model))
    scheduler = Scheduler(Runner(model, tokenizer.vocabulary, capacity))
    works = {"prefill": (min(PROMPT_TOKENS, context - 1), 1), "decode": (before, NEW_TOKENS)}
    ours, theirs = {work: [] for work in works}, {work: [] for work in works}
    for prompt, count in [*works.values()] * 2:
        _rate(scheduler, prompt, min(count, 2))  # compiles, and then makes the card's graphs
    for _ in range(options.rounds):
        for work, sizes in works.items():
            ours[work].append(_rate(scheduler, *sizes))
            theirs[work] += [_llama_rate(name, *sizes, options)] if options.llama_bench else []
    print(f"\n{name}{f' in {options.quantize}' if options.quantize else ''}, in tokens a second")
    header = ["", "median", "best", "llama.cpp's median", "best", "ours / theirs"]
    titles = f"prefill {works['prefill'][0]}", f"decode {NEW_TOKENS} after {before}"
    rows = [[x, *_cells(ours[work], theirs[work])] for x, work in zip(titles, works, strict=True)]
    print_table(header[: len(rows[0])], rows)
    _print_bandwidth(model, statistics.median(ours["decode"]), options)
    error = _disagreement(model, scheduler)
    print(f"  log-probabilities beside a pass with no cache: {verdict(error, TOLERANCE)}")
    if options.kernels:
        scheduler.add(sequence := _sequence(scheduler, max(before, NEW_TOKENS // 2), 3))
        while not sequence.generated:
            scheduler.step()
        print_slowest_kernels(scheduler.step, options)
    return error <= TOLERANCE


def _cells(ours: list[float], theirs: list[float]) -> list[str]:
    cells = [f"{pick(x):,.1f}" for x in (ours, theirs) if x for pick in (statistics.median, max)]
    return cells + [
        f"{statistics.median(ours) / statistics.median(theirs):.0%}" for _ in theirs[:1]
    ]


def _sequence(scheduler: Scheduler, prompt: int, count: int) -> Continuation:
    """Of new random tokens each time, so that none are found in the cache."""
    tokens = _random.choices(range(scheduler.runner.vocabulary), k=prompt)
    return Continuation(tokens, count, Chooser(Sampling(temperature=0)))


def _finish(scheduler: Scheduler, sequence: Continuation) -> None:
    scheduler.add(sequence)
    while not sequence.finish_reason:
        scheduler.step()
    if sequence.error:
        raise sequence.error


def _rate(scheduler: Scheduler, prompt: int, count: int) -> float:
    """Of the prompt if one token follows it, and else of the tokens after the first."""
    scheduler.add(sequence := _sequence(scheduler, prompt, count))
    times = [time.perf_counter()]
    while not sequence.finish_reason:
        if scheduler.step():
            times.append(time.perf_counter())
    if sequence.error:
        raise sequence.error
    return (count - 1) / (times[-1] - times[1]) if count > 1 else prompt / (times[1] - times[0])


def _llama_rate(file: str, prompt: int, count: int, options: Options) -> float:
    """llama-bench warms up by itself, and chooses no tokens."""
    work = ("-p", prompt, "-n", 0) if count == 1 else ("-p", 0, "-n", count, "-d", prompt - 1)
    machine = ("-t", engine.device_info("cpu")["threads"], "-ngl", 999 if options.on_gpu else 0)
    command = [options.llama_bench, "-m", file, "-r", 1, "-o", "json", *work, *machine]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise ZooError(f"llama-bench failed: {done.stderr.strip()[-500:]}")
    return json.loads(done.stdout)[0]["avg_ts"]


def _print_bandwidth(model: LanguageModel, rate: float, options: Options) -> None:
    """A step reads every weight but the embedding's. The cache's bytes are not counted."""
    parts = model.blocks, model.norm, model.head
    read = sum(x.numel() * x.element_size() for part in parts for x in part.state_dict().values())
    source, target = torch.ones(2, 4 * COPY_BYTES, dtype=torch.uint8, device=options.peer)
    race([copy := Contender("torch", lambda: target.copy_(source)[0])], options)
    limit = 2 * len(source) / min(copy.samples)
    print(
        f"  a step reads {read / 1e6:,.0f} MB in {duration(1 / rate)}, which is "
        f"{read * rate / limit:.0%} of a copy's {limit / 1e9:,.1f} GB/s"
    )


def _disagreement(model: LanguageModel, scheduler: Scheduler) -> float:
    """As a share of the largest magnitude among the log-probabilities."""
    sequence = _sequence(scheduler, CHECKED_TOKENS // 2, CHECKED_TOKENS // 2 + 1)
    sequence.alternatives = 0
    _finish(scheduler, sequence)
    tokens = engine.tensor(sequence.tokens, device=model.norm.weight.device)
    with engine.no_grad():
        logits = model(tokens[None, :-1])[0, :, : scheduler.runner.vocabulary].float()
        wanted = logits.log_softmax(-1)[sequence.prompt_length - 1 :].numpy()
    pairs = zip(sequence.scores, wanted, sequence.tokens[sequence.prompt_length :], strict=True)
    errors = [abs(score.logprob - row[token]) for score, row, token in pairs]
    return float(max(errors) / abs(wanted).max())
