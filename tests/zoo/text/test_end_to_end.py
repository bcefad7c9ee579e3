"""From a messy file of chats to a served answer, with every step between."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.zoo.disturbances import KILL, disturbed, posix
from tests.zoo.samples import weights
from tests.zoo.serve.servers import PATIENCE, Site
from tests.zoo.text.texts import RECIPE, json_lines, write

ANSWERS = {"Where?": "Café", "Who?": "Zoë"}


def messy():
    """Three layouts and their clutter, as Notepad saves them."""
    rows = []
    for question, answer in ANSWERS.items():
        turns = [{"from": "Human", "value": question}, {"from": "gpt", "value": answer}]
        rows += [
            {"conversations": turns, "id": 7},
            {" Instruction": question, "input": None, "OUTPUT": answer},
            {"prompt": question, "completion": answer},
        ]
    lines = (json.dumps(row, ensure_ascii=False) + " ,\r\n\r\n" for row in rows * 4)
    return write(Path("my chats.jsonl.txt"), "".join(lines), "utf-16")


@posix
@pytest.mark.exhaustive
def test_chats_are_trained_on_killed_resumed_moved_exported_and_served(zoo):
    recipe = write(Path("tiny.toml"), RECIPE.replace("steps = 12", "steps = 100"))
    rows = [{"prompt": q, "completion": a} for q, a in ANSWERS.items() for _ in range(3)]
    clean = write(Path("clean.jsonl"), json_lines(rows * 4))
    assert zoo("train", recipe, "--data", clean, "--out", "unbroken").code == 0

    assert disturbed(recipe, KILL, "--data", messy(), step=18).returncode == -signal.SIGKILL
    assert "Resuming at step 14" in zoo("train", "--resume", "--out", "run").err
    moved = Path("run").rename("another place")
    assert weights(moved) == weights(Path("unbroken"))

    assert zoo("export", moved, "--out", "export").code == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("export")
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    chats = [[{"role": "user", "content": question}] for question in ANSWERS]
    for chat, answer in zip(chats, ANSWERS.values(), strict=True):
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            tokens = model.generate(**prompt, max_new_tokens=9, do_sample=False)
        reply = tokens[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(reply, skip_special_tokens=True) == answer

    options = "--port=0", "--device=cpu", "--slots=1"  # The default host is the loopback.
    command = [sys.executable, "-m", "zoo", "serve", "export", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Ready"))
            site = Site(re.search(r"http://127\.0\.0\.1:\d+", ready)[0])
            replies = [site.chat(chat) for chat in chats]
            assert [each.choices[0].message.content for each in replies] == [*ANSWERS.values()]
            assert (replies[0].model, replies[0].choices[0].finish_reason) == ("export", "stop")
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 0
            assert process.stderr.read() == "Shutting down.\n"
        finally:
            process.kill()
