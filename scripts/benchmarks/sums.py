"""Teaches a small chat model by GRPO to add in a fixed form, and scores it on other sums."""

import itertools
import random
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.race import Options
from benchmarks.runs import begun, finish, write_rows
from benchmarks.tables import duration, print_table
from zoo.decoding.groups import GroupSampler
from zoo.decoding.sampling import Sampling
from zoo.devices.hardware import precision
from zoo.train.loop import Loop

HELD_OUT = 128
SIZES = ((30, 32), (100, 256))  # On the CPU and on a GPU: the steps, and the replies of each.
SETTINGS = {"task.slots": 256, "task.max_completion_length": 14, "optimizer.all.lr": 1e-5}
ROOM = 64  # The tokens of a scored reply, so that a wordy one gets to its answer.
GAIN = 0.3  # The least, in the share of sampled replies that are right and in form.


def in_form(completions: list[Any], answer: list[str]) -> list[float]:
    forms = (re.escape(each.partition("=")[0]) + r"= \d+" for each in answer)
    return [bool(re.fullmatch(*pair)) for pair in zip(forms, _texts(completions), strict=True)]


def right(completions: list[Any], answer: list[str]) -> list[float]:
    return [text == wanted for text, wanted in zip(_texts(completions), answer, strict=True)]


def right_in_any_form(completions: list[Any], answer: list[str]) -> list[float]:
    """Whether the sum stands anywhere in the reply. It is no reward."""
    pairs = zip(_texts(completions), answer, strict=True)
    return [wanted.split()[-1] in re.findall(r"\d+", text) for text, wanted in pairs]


def _texts(completions: list[Any]) -> list[str]:
    return [each[0]["content"].strip().removesuffix(".") for each in completions]


def make_rows() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """To train on, and held out. Two numbers come in one order only."""
    draws, rows = random.Random(0), []
    for pair in itertools.combinations(range(10, 100), 2):
        a, b = draws.sample(pair, 2)
        asked = {"role": "user", "content": f"Add {a} and {b}. Answer in the form a + b = c."}
        rows.append({"prompt": [asked], "answer": f"{a} + {b} = {a + b}"})
    draws.shuffle(rows)
    return rows[HELD_OUT:], rows[:HELD_OUT]


def sums(options: Options) -> bool:
    train, held_out = make_rows()
    steps, size = SIZES[options.on_gpu]
    model, steps = options.model or "smollm2", options.steps or steps
    settings = SETTINGS | {"finetune.model": model, "train.steps": steps}
    settings |= {"train.batch_size": options.batch_size or size}
    with tempfile.TemporaryDirectory() as scratch:
        settings |= {"data.path": write_rows(Path(scratch), train), "data.validation_share": 0}
        with begun("grpo", settings, options, in_form, right) as loop:
            sampler = GroupSampler(loop.model, loop.task.tokenizer, 2 * ROOM, HELD_OUT)
            before = _shares(loop, sampler, held_out)
            print("before:", ", ".join(f"{name} {x:.1%}" for name, x in before.items()))
            seconds = finish(loop)
            after = _shares(loop, sampler, held_out)
    taken = f"{steps} steps of {settings['train.batch_size']} replies took {duration(seconds)}"
    print(f"\n{model} on {HELD_OUT} held-out sums; {taken}")
    rows = [[name, f"{before[name]:.1%}", f"{after[name]:.1%}"] for name in before]
    print_table(["", "before", "after"], rows)
    return after["sampled, right"] - before["sampled, right"] >= GAIN


def _shares(loop: Loop, sampler: GroupSampler, rows: list[dict[str, Any]]) -> dict[str, float]:
    """A reply that is begun for the model, up to the equals sign, shows its arithmetic alone."""
    tokenizer, answers, shares = loop.task.tokenizer, [row["answer"] for row in rows], {}

    def complete(starts: list[str], sampling: Sampling) -> list[Any]:
        prompts = [
            (tokenizer.encode_chat(row["prompt"], True) + tokenizer.encode(start, start=False), ())
            for row, start in zip(rows, starts, strict=True)
        ]
        with precision(loop.config.train.device, loop.config.train.dtype):
            replies = sampler.sample(prompts, 1, ROOM, sampling)
        return [[{"content": x + y.text}] for x, y in zip(starts, replies, strict=True)]

    for manner, sampling in (("greedy", Sampling(0)), ("sampled", Sampling(1, seed=0))):
        completions = complete([""] * len(rows), sampling)
        for check in (right, in_form, right_in_any_form):
            name = f"{manner}, {check.__name__.replace('_', ' ')}"
            shares[name] = statistics.fmean(check(completions, answers))
        begun_for_it = _texts(complete([x.rpartition(" ")[0] for x in answers], sampling))
        pairs = zip(answers, begun_for_it, strict=True)
        found = (bool(re.match(re.escape(answer) + r"\b", text)) for answer, text in pairs)
        shares[f"{manner}, right when begun for it"] = statistics.fmean(found)
    return shares
