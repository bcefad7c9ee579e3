import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.zoo.agreement import assert_close
from tests.zoo.encoders import samples
from tests.zoo.families import samples as decoders
from tests.zoo.methods.conftest import (
    PLAIN_SGD,
    STRATEGIES,
    assert_devices_agree,
    assert_resumes,
    assert_same_update,
    decoder,
    logged,
    train,
    write_rows,
)
from zoo.tasks.embedding import _ranks

WORDS = ["".join(each) for each in itertools.permutations("aeio", 2)]
ROWS = [{"anchor": x, "positive": f"{x} a", "negative": f"{x[::-1]} e"} for x in WORDS]
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@pytest.fixture
def base():
    write_rows(ROWS)
    samples.save("base", "bert", "tokens", **NO_DROPOUT)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--lora=2", "--dtype=bf16"]], ids=["full", "lora"])
def test_it_learns_and_resumes_with_dropout(zoo, base, flags):
    own = "--batch-size=12", "--set=task.mini_batch_size=8", "--set=model.dropout=0.01"
    results = assert_resumes(
        "embed", *own, "--validation=rows.jsonl", "--lr=0.01", *flags, steps=12
    )
    assert results["val_loss"] < results["initial_val_loss"] and results["searched"] == 24
    assert results["recall_at_1"] >= results["initial_recall_at_1"]
    scores = zoo("eval", "whole", "--json").json
    assert scores["val_loss"] == pytest.approx(results["val_loss"], rel=0.1)


@pytest.mark.exhaustive
def test_copies_of_a_positive_are_not_its_negatives(base):
    write_rows({"anchor": word, "positive": "a"} for word in WORDS[:4])
    assert train("embed", "run", "--steps=1", "--batch-size=4", *PLAIN_SGD).code == 0
    assert logged("run", "train_loss") == [pytest.approx(0, abs=1e-6)]


def test_what_it_cannot_train_is_refused(base):
    assert train("embed", "run", "--lora=2", "--quantize=int8").refused("for language models")
    assert train("embed", "run", "--devices=2", "--strategy=tensor").refused("splits language")
    write_rows({"anchor": word, "positive": word} for word in WORDS)
    assert train("embed", "run", "--batch-size=1").refused("Raise --batch-size")
    write_rows([{"query": "a", "pos": ["e"]}, {"query": "a", "pos": ["e", "i"]}])
    assert train("embed", "run").refused("line 2", "several positives")
    write_rows([ROWS[0] | {"label": 0}])
    assert train("embed", "run").refused("line 1", "'label'")
    write_rows(ROWS)
    Path("base/modules.json").write_text("[]")
    outcome = train("embed", "run")
    assert outcome.refused("modules.json") and "that row" not in outcome.err


@pytest.mark.exhaustive
def test_a_run_says_which_columns_it_took_in_order(zoo, base):
    write_rows({"Question": word, "Answer": f"{word} a"} for word in WORDS)
    outcome = train("embed", "run", "--steps=1", "--batch-size=4")
    assert "anchor from 'question'; positive from 'answer'" in outcome.err
    assert zoo("eval", "run", "--data=rows.jsonl", "--json").code == 0


def search_scores(zoo, model):
    """From the vectors of `zoo embed`."""
    texts = [row[name] for name in ROWS[0] for row in ROWS]
    vectors = np.array(zoo("embed", model, *texts, "--json").json["embeddings"])
    anchors, corpus = np.split(vectors / np.linalg.norm(vectors, axis=1)[:, None], [len(ROWS)])
    cosines = anchors @ corpus.T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1)
    return {"recall_at_1": np.mean(ranks == 1), "mrr_at_10": np.mean((ranks <= 10) / ranks)}


def assert_scores(found, wanted):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)


def test_an_embedder_with_no_run_is_scored_by_its_search(zoo):
    write_rows(ROWS)
    samples.save("plain", "bert", "none")
    assert_scores(
        zoo("eval", "plain", "--data=rows.jsonl", "--json").json, search_scores(zoo, "plain")
    )
    assert zoo("predict", "plain", "a").refused("plain has no head", "--from plain")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_a_run_its_base_and_its_export_are_scored_side_by_side(zoo, kind):
    write_rows(ROWS)
    samples.save("base", "bert", "tokens") if kind == "encoder" else decoder()
    flags = "--steps=2", "--batch-size=12", "--lr=0.01", "--validation=rows.jsonl", "--json"
    results = train("embed", "run", *flags).json
    assert zoo("export", "run", "--out=out").code == 0
    before, after, exported = zoo("eval", "base", "run", "out", "--json").json["models"]
    assert before["val_loss"] == pytest.approx(results["initial_val_loss"], rel=1e-4)
    assert after["val_loss"] == pytest.approx(results["val_loss"], rel=1e-4)
    assert exported["val_loss"] == pytest.approx(results["val_loss"], rel=1e-4)
    for found in zoo("eval", "out", "base", "--data=rows.jsonl", "--json").json["models"]:
        assert_scores(found, search_scores(zoo, found["model"]))


@pytest.mark.exhaustive
def test_an_embedder_with_a_dense_module_is_scored_but_not_trained(zoo, base):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer("base"), modules.Pooling(16), modules.Dense(16, 4)]
    SentenceTransformer(modules=steps, device="cpu").save("dense", create_model_card=False)
    assert_scores(
        zoo("eval", "dense", "--data=rows.jsonl", "--json").json, search_scores(zoo, "dense")
    )
    assert train("embed", "run", "--from=dense").refused("Dense module")


def test_an_anchor_is_ranked_by_its_nearest_positive_and_ties_count_against_it():
    corpus = np.array([[1.0], [2.0], [2.0], [3.0]])
    assert _ranks(np.ones((3, 1)), corpus, [[0], [1], [0, 3]]).tolist() == [4, 3, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_devices_agree(base, strategy):
    assert_devices_agree("embed", strategy, "--batch-size=5", "--set=task.mini_batch_size=4")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mini", "pooling"), [(32, "mean"), (5, "cls")])
def test_a_step_is_sentence_transformers_which_loads_the_export(zoo, base, mini, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses, modules

    encoder = modules.Transformer("base")
    theirs = SentenceTransformer(
        modules=[encoder, modules.Pooling(encoder.get_embedding_dimension(), pooling)], device="cpu"
    )
    if pooling != "mean":
        theirs.save("embedder")
    flags = "--steps=1", "--batch-size=12", "--lr=0.1", f"--set=task.mini_batch_size={mini}"
    source = "--from=base" if pooling == "mean" else "--from=embedder"
    assert train("embed", "run", source, *flags, *PLAIN_SGD).code == 0
    before = copy.deepcopy(theirs.state_dict())
    columns = [theirs.preprocess([row[name] for row in ROWS]) for name in ROWS[0]]
    (loss := losses.MultipleNegativesRankingLoss(theirs)(columns, None)).backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert logged("run", "train_loss") == [pytest.approx(loss.item(), rel=1e-4)]

    def load(folder):
        model = SentenceTransformer(folder, device="cpu")
        model[0].auto_model.pooler = None  # It is new each time, and nothing reads it.
        return model

    assert_same_update("run", before, theirs.state_dict(), load)
    assert_close(
        np.array(zoo("embed", "run", *WORDS, "--json").json["embeddings"]),
        load("exported").encode(WORDS),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", decoders.SAMPLES)
def test_a_decoders_step_is_sentence_transformers_which_loads_the_export(zoo, name):
    """The longest texts are cut."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses, modules

    write_rows(rows := [row | {"positive": row["anchor"] * n} for n, row in enumerate(ROWS, 1)])
    decoders.save(decoders.configure(name), "base")
    eager = {"attn_implementation": "eager"}
    first = modules.Transformer(
        "base",
        max_seq_length=16,
        model_kwargs=eager,
        processor_kwargs={"pad_token": "<|endoftext|>", "chat_template": None},
    )
    first.modality_config.pop("message", None)
    theirs = SentenceTransformer(modules=[first, modules.Pooling(32, "lasttoken")], device="cpu")
    flags = "--steps=1", "--batch-size=12", "--lr=0.01", "--context=16"
    assert train("embed", "run", *flags, *PLAIN_SGD).code == 0
    before = copy.deepcopy(theirs.state_dict())
    columns = [theirs.preprocess([row[column] for row in rows]) for column in rows[0]]
    (loss := losses.MultipleNegativesRankingLoss(theirs)(columns, None)).backward()
    torch.optim.SGD(theirs.parameters(), lr=0.01).step()
    assert logged("run", "train_loss") == [pytest.approx(loss.item(), rel=1e-4)]

    def load(folder):
        return SentenceTransformer(folder, device="cpu", model_kwargs=eager)

    assert_same_update("run", before, theirs.state_dict(), load)
    texts = [row["positive"] for row in rows]
    vectors = zoo("embed", "run", *texts, "--json").json["embeddings"]
    assert_close(np.array(vectors), load("exported").encode(texts))
    assert "zoo embed MODEL" in Path("exported/README.md").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--lora=2", "--quantize=nf4"]], ids=["full", "qlora"])
def test_a_decoder_learns_and_resumes(flags):
    write_rows(ROWS)
    decoder()
    own = "--batch-size=12", "--set=task.mini_batch_size=8", "--validation=rows.jsonl"
    results = assert_resumes("embed", *own, "--lr=0.003", *flags)
    assert results["val_loss"] < results["initial_val_loss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_devices_agree_on_a_decoder(strategy):
    write_rows(ROWS)
    decoder()
    assert_devices_agree("embed", strategy, "--batch-size=5", "--set=task.mini_batch_size=4")


def test_a_search_that_cannot_fail_has_no_score(zoo):
    samples.save("base", "bert", "none")
    write_rows({"anchor": word, "positive": f"{word} a"} for word in WORDS)
    outcome = train("embed", "run", "--steps=1", "--batch-size=4", "--keep-best", "--json")
    assert outcome.err.count("texts to search: 1, too few") == 1 and outcome.json["searched"] == 1
    assert not [name for name in outcome.json if "recall" in name or "val_loss" in name]
    write_rows(ROWS[:5])
    scores = zoo("eval", "base", "--data=rows.jsonl", "--json").json
    assert (scores["searched"], "recall_at_1" in scores) == (10, True)
    assert "recall_at_10" not in scores


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_an_adapter_gives_its_runs_vectors_here_and_by_its_card(zoo, hub_server, kind):
    """The longest text is cut."""
    write_rows(ROWS)
    samples.save("base", "bert", "tokens") if kind == "encoder" else decoder()
    flags = "--steps=2", "--batch-size=12", "--lr=0.05", "--lora=2", "--context=8"
    assert train("embed", "run", *flags).code == 0
    assert zoo("export", "run", "--adapter", "--out=MODEL").code == 0
    texts, found = [WORDS[0], " ".join(WORDS)], {}
    wanted = np.array(zoo("embed", "run", *texts, "--json").json["embeddings"])
    files = {x.relative_to("MODEL").as_posix(): x for x in Path("MODEL").rglob("*") if x.is_file()}
    hub_server.models["me/adapter"] = {name: each.read_bytes() for name, each in files.items()}
    for name in ("MODEL", "me/adapter"):
        assert_close(np.array(zoo("embed", name, *texts, "--json").json["embeddings"]), wanted)
    code = Path("MODEL/README.md").read_text().partition("```python")[2].partition("```")[0]
    assert "SentenceTransformer(" in code
    exec(code.replace('["INPUT"]', repr(texts)), found)
    assert_close(found["vectors"], wanted)
