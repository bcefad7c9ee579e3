"""Several adapters over one base, against peft."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from tests.zoo.conftest import invoke
from tests.zoo.language import references
from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, COMPLETIONS, HELLO, RESPONSES, error_of, finish
from zoo.base.errors import ZooError
from zoo.loading.switched import read_switched

PROMPT = list(b"The same long prompt, which fills two pages of the cache.")
SETTINGS = {
    "wide": {"r": 4, "lora_alpha": 3, "target_modules": "all-linear"},
    "narrow": {"r": 1, "use_rslora": True, "target_modules": ["v_proj", "lm_head"]},
}
SMALL = "--slots=4", "--context=128"


def save_adapter(base, out, **settings):
    model = peft.get_peft_model(references.load(base), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(out)
    return model.eval()


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    """The flags that name the adapters, and peft's model for each name."""
    folder = tmp_path_factory.mktemp("adapters")
    models = {name: save_adapter(tiny[0], folder / name, **x) for name, x in SETTINGS.items()}
    return [f"--adapter={name}={folder / name}" for name in models], models | {"tiny": tiny[1]}


def scored(site, name):
    fields = {"max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    return site.open(COMPLETIONS, {"model": name, "prompt": PROMPT} | fields)


def logprobs_of(connection):
    body = json.loads(finish(connection).text)
    assert "choices" in body, body
    return body["choices"][0]["logprobs"]["token_logprobs"], body


def greedy_logprobs(model, count=20):
    tokens, found = list(PROMPT), []
    with torch.no_grad():
        for _ in range(count):
            best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).max(0)
            tokens.append(int(best.indices))
            found.append(float(best.values))
    return found


@pytest.mark.exhaustive
def test_each_row_of_a_batch_has_its_own_adapter(tiny, adapted, monkeypatch):
    flags, models = adapted
    server, batches = servers.of_command(monkeypatch, tiny[0], *flags, *SMALL), []
    decode = server.runner.decode

    def noting(rows, *more):
        batches.append({row.place.adapter for row in rows if row})
        return decode(rows, *more)

    server.runner.decode = noting
    with servers.listening(server) as site:
        for cached in (0, 48):  # A prompt is shared within an adapter, and never across.
            for name, connection in [(name, scored(site, name)) for name in models]:
                found, body = logprobs_of(connection)
                np.testing.assert_allclose(found, greedy_logprobs(models[name]), atol=2e-4)
                assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
                assert body["model"] == name
        assert {0, 1, 2} in batches


def test_the_model_field_picks_an_adapter(server, actor):
    server, numbers, decode = copy.copy(server), [], actor.decode
    server.adapted = [replace(server.served, name=x, adapter=n) for n, x in enumerate(SETTINGS, 1)]
    actor.decode = lambda rows: (numbers.append(rows[0].place.adapter), decode(rows))[1]
    with servers.running(server, actor) as site:
        cards = [(each.id, each.parent) for each in site.client.models.list().data]
        assert cards == [("tiny", None), ("wide", "tiny"), ("narrow", "tiny")]
        assert site.client.models.retrieve("wide").id == "wide"
        names = [site.chat(model=name, max_tokens=1).model for name in ("narrow", "wide", None)]
        assert (names, numbers) == (["narrow", "wide", "tiny"], [2, 1, 0])
        body = {"model": "gpt-4o", "messages": HELLO, "prompt": "Hi", "input": "Hi"}
        for route in (CHAT, COMPLETIONS, RESPONSES, "/v1/embeddings", "/tokenize"):
            error = error_of(site.fetch(route, body), 404)
            assert error["code"] == "model_not_found" and "narrow" in error["message"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flag", ["--quantize=int8", "--devices=2", "--draft=lookup"])
def test_adapters_go_with_the_other_flags(tiny, adapted, monkeypatch, flag):
    flags, models = adapted
    with servers.listening(servers.of_command(monkeypatch, tiny[0], *flags, *SMALL, flag)) as site:
        for name, connection in [(name, scored(site, name)) for name in models]:
            count, tolerance = (1, 0.1) if "quantize" in flag else (20, 2e-4)
            wanted = greedy_logprobs(models[name], count)
            np.testing.assert_allclose(logprobs_of(connection)[0][:count], wanted, atol=tolerance)
        vector = site.client.embeddings.create(model="wide", input="Hi").data[0].embedding
        with torch.no_grad():
            outputs = models["wide"](
                torch.tensor([[servers.START, *b"Hi"]]), output_hidden_states=True
            )
        np.testing.assert_allclose(vector, outputs.hidden_states[-1][0, -1], atol=10 * tolerance)


@pytest.mark.exhaustive
def test_a_run_is_an_adapter_with_its_own_chat_template(tiny, monkeypatch):
    answer = {"role": "assistant", "content": "Yes"}
    rows = (
        json.dumps({"messages": [{"role": "user", "content": str(n)}, answer]}) for n in range(40)
    )
    Path("chats.jsonl").write_text("\n".join(rows))
    flags = "--lora=2", "--steps=3", "--lr=0.05", "--context=64", "--batch-size=2", "--out=run"
    assert invoke("train", "sft", "--from", tiny[0], "--data=chats.jsonl", *flags).code == 0
    Path("run/chat_template.jinja").write_text("Own: " + servers.TEMPLATE)
    replies = []
    for arguments in (["run", "--name=mine"], [tiny[0], "--adapter=mine=run"]):
        with servers.listening(servers.of_command(monkeypatch, *arguments, *SMALL)) as site:
            reply = site.chat(model="mine", logprobs=True)
            replies.append([each.logprob for each in reply.choices[0].logprobs.content])
    np.testing.assert_allclose(*replies, atol=2e-4)


def test_what_cannot_share_the_base_is_refused(zoo, tiny, adapted):
    for flags, words in [
        (["--adapter=nameless"], "NAME=PATH"),
        ([adapted[0][0], adapted[0][0]], "two models"),
        ([f"--adapter=whole={tiny[0]}"], "is no adapter"),
    ]:
        assert zoo("serve", tiny[0], "--port=0", *flags).refused(words)
    save_adapter(tiny[0], "normed", **SETTINGS["wide"], modules_to_save=["norm"])
    with pytest.raises(ZooError, match="also replaces"):
        read_switched("a", "normed", str(tiny[0]))
    references.save(references.llama_config(vocab_size=262, hidden_size=16), "other")
    with pytest.raises(ZooError, match="does not fit"):
        read_switched("a", adapted[0][0].split("=")[2], "other")
