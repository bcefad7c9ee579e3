"""Embeddings, reranking, classes and tokens, against transformers."""

import asyncio
import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.zoo.agreement import assert_close
from tests.zoo.encoders import samples
from tests.zoo.encoders.test_embed import write_older_files
from tests.zoo.images import samples as images
from tests.zoo.language.references import edit_json
from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, HELLO, error_of
from zoo.base.errors import ZooError
from zoo.serve.errors import ApiError
from zoo.serve.pooling.batching import Batcher, Group, Input

TEXTS = ["rome film", "film", "ann, rome"]
LONG = "a " * 200
EMBEDDINGS, RERANK, CLASSIFY = "/v1/embeddings", "/v1/rerank", "/v1/classify"


@pytest.fixture
def serve(monkeypatch):
    return lambda *arguments: servers.listening(servers.of_command(monkeypatch, *arguments))


def post(site, route, **body):
    response = site.fetch(route, body)
    assert response.status == 200, response.text
    return json.loads(response.text)


def encoded(*texts):
    return samples.tokenizer("bert")(*texts, padding=True, return_tensors="pt")


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def test_an_embedder(serve):
    reference = samples.save("model", "bert", "none")
    write_older_files("model", {"pooling_mode_cls_token": True})
    wanted = torch.nn.functional.normalize(reference(**encoded(TEXTS)).last_hidden_state[:, 0])
    with serve("model") as site:

        def vectors(given, **options):
            found = site.client.embeddings.create(model="any", input=given, **options)
            return [each.embedding for each in found.data]

        assert_close(vectors(TEXTS), wanted)  # The client asks for base64.
        rows = [post(site, "/tokenize", prompt=text)["tokens"] for text in TEXTS]
        assert_close(vectors(rows, encoding_format="float"), wanted)
        assert_close(vectors(TEXTS, dimensions=4), torch.nn.functional.normalize(wanted[:, :4]))
        assert post(site, EMBEDDINGS, input=TEXTS)["usage"]["total_tokens"] == sum(map(len, rows))
        results = post(site, RERANK, query=TEXTS[2], documents=TEXTS[:2])["results"]
        scores = {each["index"]: each["relevance_score"] for each in results}
        assert_close([scores[0], scores[1]], wanted[:2] @ wanted[2])
        cut = vectors(["a " * 6 + "b", "a " * 6, LONG], extra_body={"truncate_prompt_tokens": 8})
        assert_close(cut, np.array([cut[1]] * 3))
        for body, param in [
            ({"input": []}, "input"),
            ({"input": ["a", ""]}, "input[1]"),
            ({"input": ["a", 5]}, "input[1]"),
            ({"input": ["a", LONG]}, "input[1]"),
            ({"input": "\ud800"}, "input"),
            ({"input": [[9, 9]]}, "input[0]"),
            ({"input": [2, 99999]}, "input[0]"),
            ({"input": TEXTS, "dimensions": 17}, "dimensions"),
        ]:
            assert error_of(site.fetch(EMBEDDINGS, body))["param"] == param
        error = error_of(site.fetch(CHAT, {"messages": HELLO}))
        assert error["code"] == "unsupported_route" and EMBEDDINGS in error["message"]


@pytest.mark.exhaustive
def test_a_reranker(serve):
    logits = samples.save("model", "bert", "scores")(**encoded(["ann"] * 3, TEXTS)).logits[:, 0]
    order = logits.argsort(descending=True).tolist()
    with serve("model") as site:
        documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
        results = post(site, RERANK, query="ann", documents=documents, top_n=2)["results"]
        assert [(x["index"], x["document"]["text"]) for x in results] == [
            (n, TEXTS[n]) for n in order[:2]
        ]
        assert_close([each["relevance_score"] for each in results], logits[order[:2]].sigmoid())
        long = {"query": "ann", "documents": ["a", LONG]}
        assert error_of(site.fetch(RERANK, long))["param"] == "documents[1]"
        assert len(post(site, "/v2/rerank", **long, truncate=True)["results"]) == 2
    identity = "torch.nn.modules.linear.Identity"
    edit_json(Path("model/config.json"), sbert_ce_default_activation_function=identity)
    with serve("model") as site:
        results = post(site, RERANK, query="ann", documents=TEXTS)["results"]
        assert_close([each["relevance_score"] for each in results], logits[order])


@pytest.mark.exhaustive
def test_a_reranker_that_sentence_transformers_saved(serve):
    from sentence_transformers import CrossEncoder  # It is slow to import.

    samples.save("base", "bert", "scores")
    (theirs := CrossEncoder("base")).save("model", create_model_card=False)
    with serve("model") as site:
        results = post(site, RERANK, query="ann", documents=TEXTS)["results"]
    scores = [each["relevance_score"] for each in sorted(results, key=lambda x: x["index"])]
    assert_close(scores, theirs.predict([("ann", text) for text in TEXTS]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("head", ["classes", "multilabel", "tags", "tokens", "spans"])
def test_each_head_gives_what_zoo_predict_does(zoo, serve, head):
    reference = samples.save("model", "bert", head)
    text, passage = "ann [MASK]" if head == "tokens" else "ann, rome", "film rome"
    flags = ["--passage", passage] * (head == "spans")
    (wanted,) = zoo("predict", "model", text, *flags, "--json").json["predictions"]
    with serve("model") as site:
        (found,) = post(site, CLASSIFY, input=[[text, passage] if flags else text])["data"]
        keys = wanted.keys() & {"top", "labels", "entities", "words"}
        assert keys and all(found[key] == wanted[key] for key in keys)
        if head == "classes":
            data = post(site, "/classify", input=TEXTS)["data"]
            assert_close([x["probs"] for x in data], reference(**encoded(TEXTS)).logits.softmax(1))
            error_of(site.fetch(RERANK, {"query": "a", "documents": TEXTS}))
        if head in ("tokens", "spans"):
            error_of(site.fetch(CLASSIFY, {"input": "ann"}))


@pytest.mark.exhaustive
def test_an_image_classifier(zoo, serve):
    reference, pictures = images.save("model", "vit"), [picture(0), picture(1)]
    processor = transformers.BitImageProcessorPil.from_pretrained("model")
    pixels = processor([Image.open(io.BytesIO(each)) for each in pictures], return_tensors="pt")
    wanted, texts = (
        reference(**pixels).logits.softmax(1),
        [base64.b64encode(x).decode() for x in pictures],
    )
    url = f"data:image/png;base64,{texts[1]}"
    Path("1.png").write_bytes(pictures[1])
    with serve("model") as site:
        assert_close(
            [x["probs"] for x in post(site, CLASSIFY, input=[texts[0], url])["data"]], wanted
        )
        part = {"type": "image_url", "image_url": {"url": url}}
        (first,) = post(site, CLASSIFY, messages=[{"role": "user", "content": [part]}])["data"]
        (second,) = json.loads(site.fetch(CLASSIFY, pictures[1], Content_Type="image/png").text)[
            "data"
        ]
        assert_close([first["probs"], second["probs"]], wanted[[1, 1]])
        vector = post(site, EMBEDDINGS, input=url)["data"][0]["embedding"]
        assert_close(
            [vector], np.array(zoo("embed", "model", "1.png", "--json").json["embeddings"])
        )
        for bad in (f"{site.url}/health", "1.png", texts[0][:200], "AAAA", 5):
            error = error_of(site.fetch(CLASSIFY, {"input": [url, bad]}))
            assert error["param"] == "input[1]" and "/tmp" not in error["message"]
    assert zoo("serve", "model", "--port=0", "--slots=2").refused("--slots is for language models")


@pytest.mark.exhaustive
def test_a_run_on_digits(zoo, serve, finished):
    Path("1.png").write_bytes(picture(1))
    (wanted,) = zoo("predict", finished[0], "1.png", "--json").json["predictions"]
    with serve(finished[0]) as site:
        (found,) = json.loads(site.fetch(CLASSIFY, picture(1), Content_Type="image/png").text)[
            "data"
        ]
    assert found["top"] == wanted["top"]


@pytest.mark.exhaustive
def test_a_language_model_embeds_by_its_last_token(site, tiny):
    outputs = tiny[1](torch.tensor([[servers.START, *b"Hello"]]), output_hidden_states=True)
    found = site.client.embeddings.create(model="any", input="Hello").data[0].embedding
    assert_close(found, outputs.hidden_states[-1][0, -1])


def test_tokens_are_those_of_transformers(stage, tiny):
    theirs, text = transformers.AutoTokenizer.from_pretrained(tiny[0]), "猫 <|eot_id|>" + "x" * 2000
    found = post(stage, "/tokenize", prompt=text, return_token_strs=True)
    assert (found["tokens"], found["max_model_len"]) == (theirs.encode(text), servers.CONTEXT)
    assert found["token_strs"] == theirs.convert_ids_to_tokens(found["tokens"])
    plain = post(stage, "/tokenize", content=text)["tokens"]
    assert plain == theirs.encode(text, add_special_tokens=False)
    assert post(stage, "/detokenize", tokens=plain) == {"prompt": text, "content": text}
    assert post(stage, "/tokenize", messages=HELLO)["count"] == stage.chat().usage.prompt_tokens
    for route, body in [("/tokenize", {}), ("/detokenize", {"tokens": [262]})]:
        error_of(stage.fetch(route, body))


def test_requests_share_batches_and_clients_take_turns():
    batches = []

    def run(values, size):
        batches.append(values)
        if "bad" in values:
            raise ZooError("no")
        return [value.upper() for value in values]

    async def main():
        batcher = Batcher(asyncio.get_running_loop().call_soon, on_cpu=True)

        def ask(client, tokens, *values):
            inputs = [Input(Group(run, tokens), value) for value in values]
            return batcher.results(inputs, client, asyncio.Queue())

        asked = ask(b"a", 512, *"abcdefghijklmn"), ask(b"b", 8, "bad"), ask(b"c", 512, "y", "z")
        return await asyncio.gather(*asked, return_exceptions=True)

    many, failed, few = asyncio.run(main())
    assert (many, type(failed), few) == (list("ABCDEFGHIJKLMN"), ApiError, ["Y", "Z"])
    assert any({"y", "z"} < set(batch) for batch in batches[:-1]) and len(batches) == 5


def test_an_export_that_takes_pairs_is_served_so(serve):
    reference = samples.save("model", "bert", "classes")
    record = {"format": 1, "data.pair_column": "reply", "data.context": 12}
    edit_json(Path("model/config.json"), zoo_inputs=record)
    with serve("model") as site:
        (found,) = post(site, CLASSIFY, input=[["ann", "rome"]])["data"]
        assert_close([found["probs"]], reference(**encoded(["ann"], ["rome"])).logits.softmax(1))
        assert "a pair of texts" in error_of(site.fetch(CLASSIFY, {"input": "ann"}))["message"]
        assert "12" in error_of(site.fetch(CLASSIFY, {"input": [["a " * 9, "a " * 9]]}))["message"]
