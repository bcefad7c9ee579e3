"""One step of DPO or GRPO in zoo's trainer and in trl's, from the same random weights."""

import gc
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

import engine
import zoo
from benchmarks.decode_models import language_model
from benchmarks.kernels import print_slowest_kernels
from benchmarks.llama import RANK
from benchmarks.race import Contender, Options, race
from benchmarks.runs import begun, write_rows
from benchmarks.tables import duration, print_race

TOLERANCE = 0.05  # The losses are of small differences between large sums, in bf16.
GROUP, BATCHES = 8, 4  # A GRPO step has so many batches.
STEPS = 10_000  # Of the schedule, so that the rate hardly falls.
# On the CPU and on a GPU: the model, the prompts of a step, and a prompt's and a reply's tokens.
SIZES = (("tiny", 2, 32, 16), ("1b", 8, 256, 256))


@dataclass(frozen=True)
class Work:
    folder: Path
    rows: list[dict[str, str]]
    reply: int
    options: Options
    checked_runs: int

    def ours(
        self, recipe: str, settings: dict[str, Any], *rewards: Any, outcome: Callable = float
    ) -> Contender:
        options, data = self.options, write_rows(self.folder.parent, self.rows)
        settings |= {"finetune.model": str(self.folder), "finetune.lora_rank": RANK * options.lora}
        settings |= {"data.path": data, "data.validation_share": 0, "train.steps": STEPS}
        with begun(recipe, settings, options, *rewards) as loop:
            held = engine.memory_allocated(options.device)
            ours = Contender("zoo", lambda: outcome(loop.advance().item()))
            race([ours], options, self.checked_runs)
            ours.peak_bytes = held + (ours.peak_bytes or 0)
            print(f"zoo: {duration(ours.seconds)} a step, in {ours.peak_bytes / 2**20:,.0f} MiB")
            if options.kernels:
                print_slowest_kernels(ours.run, options)
        return ours

    def peer(
        self, name: str, method: str, settings: dict[str, Any], outcome: str, **more: Any
    ) -> Contender:
        options = self.options
        settings |= {"use_cpu": not options.on_gpu, "max_steps": STEPS, "logging_steps": 1}
        settings |= {"bf16": options.dtype == "bf16", "fp16": options.dtype == "fp16"}
        settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        if options.lora:
            more["peft_config"] = peft.LoraConfig(
                "CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
            )
            settings["learning_rate"] = 1e-5
        if options.on_gpu:
            torch.cuda.init()  # PyTorch has not yet used the card, and knows no statistics of it.
            torch.cuda.reset_peak_memory_stats(options.peer)
        trainer = getattr(trl, f"{method}Trainer")(
            str(self.folder),
            args=getattr(trl, f"{method}Config")(str(self.folder / "trl"), **settings),
            train_dataset=datasets.Dataset.from_list(self.rows),
            **more,
        )
        with stepping(trainer) as step:
            race([peer := Contender(name, lambda: step()[outcome])], options, self.checked_runs)
        peak = torch.cuda.max_memory_allocated(options.peer) if options.on_gpu else None
        vars(trainer).clear()
        gc.collect()
        torch.cuda.empty_cache()
        return replace(peer, peak_bytes=peak)

    def report(self, what: str, contenders: list[Contender]) -> bool:
        name = self.options.model or SIZES[self.options.on_gpu][0]
        adapters = f" with LoRA at rank {RANK}" if self.options.lora else ""
        title = f"{name}{adapters}, beside trl {trl.__version__}: {what}. Peaks include the weights"
        return print_race(title, contenders, TOLERANCE)


def dpo_step(options: Options) -> bool:
    with _work(options, ("chosen", "rejected"), checked_runs=3) as work:
        pairs = len(work.rows)
        contenders = [work.ours("dpo", {"train.batch_size": pairs})]
        for name, recomputes in (("trl", True), ("trl, not recomputing", False)):
            settings = {"per_device_train_batch_size": pairs, "gradient_checkpointing": recomputes}
            contenders.append(work.peer(name, "DPO", settings, "loss"))
    what = f"a DPO step on {pairs} pairs of {len(work.rows[0]['prompt'])} + {work.reply} tokens"
    return work.report(what, contenders)


def grpo_step(options: Options) -> bool:
    """The two draw other replies, so it is the replies' lengths that must agree."""
    lengths: list[int] = []

    def evenness(completion_ids: list[list[int]], **others: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return [statistics.fmean(token % 2 for token in each) for each in completion_ids]

    with _work(options, (), checked_runs=1) as work:
        size = len(work.rows) * GROUP // BATCHES
        shared = {"num_generations": GROUP, "max_completion_length": work.reply}
        own = {f"task.{key}": value for key, value in shared.items()}
        own |= {"train.batch_size": size, "train.accumulate": BATCHES}
        ours = work.ours("grpo", own, evenness, outcome=lambda loss: statistics.fmean(lengths))
        shared |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": BATCHES}
        peer = work.peer("trl", "GRPO", shared, "completions/mean_length", reward_funcs=evenness)
    what = (
        f"a GRPO step on {len(work.rows)} prompts of {len(work.rows[0]['prompt'])} tokens, each "
        f"with {GROUP} replies of {work.reply}, which trl draws with transformers"
    )
    return work.report(what, [ours, peer])


@contextmanager
def _work(options: Options, sides: tuple[str, ...], checked_runs: int) -> Iterator[Work]:
    """A letter is a token, and a side's last token is its end."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    name, count, prompt, reply = SIZES[options.on_gpu]
    random, lengths = np.random.default_rng(0), {"prompt": prompt} | dict.fromkeys(sides, reply - 1)
    rows = [
        {key: bytes(random.integers(97, 123, n).tolist()).decode() for key, n in lengths.items()}
        for _ in range(options.batch_size or count)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        model, tokenizer = language_model(options.model or name, options.device, "bf16", None)
        zoo.save(model, folder := Path(scratch, "model"), tokenizer)
        del model
        gc.collect()
        engine.empty_cache(options.device)
        yield Work(folder, rows, reply, options, checked_runs)


@contextmanager
def stepping(trainer: transformers.Trainer) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a function that lets the trainer's own loop take one step, and returns its log."""
    goes_on, logged = SimpleQueue[bool](), SimpleQueue[Any]()

    class Gate(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
            if "loss" in logs:
                logged.put(logs)
                control.should_training_stop = not goes_on.get()

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Gate)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: goes_on.get() and trainer.train())
        training.add_done_callback(lambda _: logged.put(None))

        def step() -> dict[str, float]:
            goes_on.put(True)
            return logged.get() or training.result()

        try:
            yield step
        finally:
            goes_on.put(False)
