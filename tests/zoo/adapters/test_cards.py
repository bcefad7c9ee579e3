"""What a model's card says can be followed, and is true."""

import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard

import zoo as library
from tests.zoo.adapters.conftest import Base
from tests.zoo.agreement import assert_close
from tests.zoo.encoders import samples
from tests.zoo.methods.conftest import decoder, logged, train, write_rows
from zoo.models.embedder import pooling_files
from zoo.tokenizer import Tokenizer


def test_only_the_validations_scores_are_listed_as_such(zoo):
    decoder()
    write_rows({"prompt": f"{n} is", "chosen": " good", "rejected": " bad"} for n in range(4))
    flags = "--steps=1", "--batch-size=4", "--validation=rows.jsonl"
    assert train("dpo", "run", *flags).code == 0
    assert zoo("export", "run", "--out=tuned").code == 0
    table = Path("tuned/README.md").read_text().partition("## Validation")[2]
    listed = dict(re.findall(r"`(.+)` \| `(.+)`", table))
    assert listed["val_loss"] == f"{logged('run', 'val_loss')[-1]:.4g}"
    assert "val_rewards/margins" in listed
    assert [name for name in listed if not name.startswith("val_")] == []


@pytest.mark.parametrize(
    ("template", "commands"),
    [
        (None, "zoo generate MODEL INPUT"),
        ("{{ messages[0].content }}", "zoo chat MODEL\nzoo generate MODEL INPUT --chat"),
    ],
)
def test_a_chat_model_is_asked_as_one(template, commands):
    Base("llama").save("base")
    (tokenizer := Tokenizer.byte_level()).chat_template = template
    library.save(library.load("base"), "saved", tokenizer)
    assert f"```sh\n{commands}\n```" in Path("saved/README.md").read_text()


@pytest.mark.exhaustive
def test_an_embedders_code_gives_the_commands_vectors(zoo):
    samples.save("base", "bert", "none")
    for name, content in pooling_files(library.load("base").config.width, "cls").items():
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_bytes(content)
    assert zoo("export", "base", "--out=MODEL").code == 0
    card, found = ModelCard.load(Path("MODEL/README.md")), {}
    assert card.data.library_name == "sentence-transformers"
    exec(card.text.partition("```python")[2].partition("```")[0], found)
    assert zoo("embed", "MODEL", "INPUT", "--out=vectors.npy").code == 0
    assert_close(np.load("vectors.npy"), found["vectors"])
