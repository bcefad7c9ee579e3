"""A tiny BERT that transformers saved, and data for each of its tasks."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.zoo.conftest import invoke

GOOD, BAD = ["fine", "great", "café"], ["poor", "awful", "dull"]
NAMES, PLACES = ["ann", "bob", "cy"], ["rome", "oslo", "lima"]
WORDS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "?", "##s", "cafe"),
    *("the", "film", "is", "in", "who", "where", *GOOD[:2], *BAD, *NAMES, *PLACES),
]
# Every batch has one shape, so that few kernels compile.
FLAGS = "--batch-size=8", "--set=eval.batch_size=8", "--set=eval.every_epochs=0", "--device=cpu"


def reviews(count):
    random = np.random.default_rng(0)
    return [
        (f"The film, is {random.choice(GOOD if n % 2 else BAD)}", "good" if n % 2 else "bad")
        for n in range(count)
    ]


def squad(count):
    random, paragraphs = np.random.default_rng(0), []
    for number in range(count):
        name, place = random.choice(NAMES).title(), random.choice(PLACES).title()
        context = f"{'the films . ' * (number % 3)}{name} is in {place}{' .' * (number % 2 + 3)}"
        questions = [
            {"question": question, "answers": [{"text": text, "answer_start": context.index(text)}]}
            for question, text in (("Who?", name), ("Where?", place))
        ]
        paragraphs.append({"context": context, "qas": questions})
    return {"version": "1.1", "data": [{"title": "People", "paragraphs": paragraphs}]}


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """With a pooler and both of pretraining's heads, as the published models have."""
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=16,
        initializer_range=0.2,
        hidden_dropout_prob=0.02,
    )
    transformers.BertForPreTraining(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return folder


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, tiny_bert):
    """A run's folder, its data and its results. Tests must not change them."""
    folder = tmp_path_factory.mktemp("classifier")
    rows = (json.dumps({"text": text, "label": label}) + "\n" for text, label in reviews(80))
    (data := folder / "reviews.jsonl").write_text("".join(rows))
    flags = "--out", folder / "run", "--lr", 0.02, "--epochs", 7, "--checkpoint-every", 50, "--json"
    outcome = invoke("train", "bert", "--from", tiny_bert, "--data", data, *FLAGS, *flags)
    return folder / "run", data, outcome.json
