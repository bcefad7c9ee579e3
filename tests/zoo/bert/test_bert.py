"""BERT against transformers, and the commands for each of its tasks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import engine
import zoo as library
from tests.zoo.bert.conftest import FLAGS, WORDS, reviews, squad
from zoo import hub
from zoo.data.text.spans import score_answer
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.task import Query
from zoo.tokenizer.pairs import PairTokenizer

TEXTS = ["The films, is CAFÉ?", "Ann [SEP] 猫"]


def outputs(model, batch):
    arrays = (batch[name].numpy() for name in ("input_ids", "attention_mask", "token_type_ids"))
    with engine.no_grad():
        return model(*map(engine.tensor, arrays)).numpy()


def answers_in_transformers(folder, paragraphs, context, overlap):
    """The best span of up to 30 tokens over all windows, found with none of zoo's code."""
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), []
    for passage, entry in (
        (each["context"], entry) for each in paragraphs for entry in each["qas"]
    ):
        whole = tokenizer(entry["question"], passage, return_offsets_mapping=True)
        head, spans = whole.sequence_ids().index(1), []
        room, count = context - head - 1, whole.sequence_ids().count(1)
        for start in range(0, count, room - min(overlap, room // 2)):
            stop = min(start + room, count)
            keep = [*range(head), *range(head + start, head + stop), -1]
            inputs = {
                k: torch.tensor(whole[k])[None, keep] for k in ("input_ids", "token_type_ids")
            }
            with torch.no_grad():
                starts, ends = (each[0, head:-1].tolist() for each in model(**inputs).to_tuple())
            places = whole.offset_mapping[head + start :]
            spans += [
                (starts[first] + ends[last], passage[places[first][0] : places[last][1]])
                for first in range(len(starts))
                for last in range(first, min(first + 30, len(ends)))
            ]
            if stop == count:
                break
        answers.append((max(spans)[1], [each["text"] for each in entry["answers"]]))
    return answers


def check_answers(zoo, run, paragraphs, context):
    """Returns the scores, once the run's answers and F1 are found to be its export's."""
    assert zoo("export", run, "--out", "exported").code == 0
    expected, found = answers_in_transformers("exported", paragraphs, context, 128), []
    task, model = make_task(RunFolder(run).read_config(), run), library.load(run)
    for each in paragraphs:
        for entry in each["qas"]:
            (odds,) = task.predict(model, Query([entry["question"]], [each["context"]]))
            found.append(max(odds, key=odds.get))
    assert found == [guess for guess, _ in expected]
    Path("rest.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    scored = zoo("eval", run, "--data", "rest.json", "--json").json
    wanted = np.mean([score_answer(*pair) for pair in expected], axis=0)
    assert [scored["exact_match"], scored["f1"]] == pytest.approx(wanted)
    return scored


@pytest.mark.parametrize("names", ["current", "old"])
def test_tokens_and_logits_with_padding_are_transformers(tiny_bert, tmp_path, names):
    theirs = transformers.BertForMaskedLM.from_pretrained(tiny_bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    batch = tokenizer(TEXTS, ["who", "the"], padding=True, return_tensors="pt")
    ours = PairTokenizer.from_folder(tiny_bert)
    assert ours.encode_batch(TEXTS) == tokenizer(TEXTS).input_ids
    folder = shutil.copytree(tiny_bert, tmp_path / "copy")
    if names == "old":
        weights = safetensors.numpy.load_file(folder / "model.safetensors")
        old = {
            k.replace("Norm.weight", "Norm.gamma").removeprefix("bert."): v
            for k, v in weights.items()
        }
        safetensors.numpy.save_file(old, folder / "model.safetensors")
    expected = theirs(**batch).logits.detach()
    np.testing.assert_allclose(outputs(library.load(folder), batch), expected, atol=1e-5)


def test_a_padding_mask_stores_no_matrix_of_scores(tiny_bert):
    block, length = library.load(tiny_bert).blocks[0].attention, 1024
    x, mask = engine.zeros(1, length, 16).realize(), (engine.arange(length) < 999).realize()
    with engine.profile() as profile:
        engine.autograd.grad(block(x, mask[None, None, None]).sum(), [block.key.weight])[
            0
        ].realize()
    assert 0 < profile.peak_bytes < 4 * length * length


def test_a_classifier_learns_and_its_export_gives_the_same_in_transformers(zoo, classifier):
    run, _, results = classifier
    assert results["accuracy"] == 1
    assert zoo("export", run, "--out", "exported").code == 0
    texts = [text for text, _ in reviews(8)]
    expected = transformers.pipeline("text-classification", "exported")(texts)
    for model in (run, "exported"):
        found = [
            each["top"][0] for each in zoo("predict", model, *texts, "--json").json["predictions"]
        ]
        assert (
            [each["class"] for each in found]
            == [each["label"] for each in expected]
            == ["bad", "good"] * 4
        )
        assert [each["probability"] for each in found] == pytest.approx(
            [each["score"] for each in expected], abs=1e-5
        )


def test_eval_counts_each_row_once_in_the_runs_numbering(zoo, classifier):
    run, data, _ = classifier
    Path("good.csv").write_text(
        "text,label\n" + '"the film, is fine",Good\n' * 8 + '"the film, is dull",good\n'
    )
    scored = zoo("eval", run, "--data", "good.csv", "--json").json
    assert (scored["examples"], scored["accuracy"]) == (9, pytest.approx(8 / 9))
    assert zoo("eval", run, "--data", data, "--json").json["examples"] == 8


def test_a_classifier_resumes_bit_for_bit(zoo, classifier, tmp_path):
    run = RunFolder(shutil.copytree(classifier[0], tmp_path / "run"))
    for path in (run.model, run.list_checkpoints()[0]):
        path.unlink()
    assert "Resuming at step 50" in zoo("train", "bert", "--resume", "--out", run.path).err
    assert run.model.read_bytes() == RunFolder(classifier[0]).model.read_bytes()


def test_a_new_classifier_keeps_the_pretrained_pooler(zoo, classifier, tiny_bert):
    flags = "--from", tiny_bert, "--data", classifier[1], "--steps", 1, "--lr", 0, "--out", "run"
    assert zoo("train", "bert", *flags, *FLAGS).code == 0
    before, after = (
        safetensors.numpy.load_file(f"{each}/model.safetensors") for each in (tiny_bert, "run")
    )
    np.testing.assert_array_equal(after["pooler.weight"], before["bert.pooler.dense.weight"])


@pytest.mark.exhaustive
def test_pretraining_with_lamb_learns_and_fills_in_a_mask(zoo, tiny_bert):
    Path("book.txt").write_text("the film is fine . " * 400)
    flags = "--from", tiny_bert, "--data", "book.txt", "--steps", 150, "--lr", 0.05, "--out", "run"
    results = zoo("train", "bert", *flags, *FLAGS, "--json").json
    assert RunFolder(Path("run")).read_config().optimizer["all"].name == "lamb"
    assert (
        results["val_loss"] < np.log(5) + 0.1 < np.log(len(WORDS)) - 1 < results["initial_val_loss"]
    )
    assert zoo("export", "run", "--out", "exported").code == 0
    (expected,) = transformers.pipeline("fill-mask", "exported", top_k=1)("the [MASK] is fine")
    best = zoo("predict", "run", "the [MASK] is fine", "--json").json["predictions"][0]["top"][0]
    assert best == {
        "class": expected["token_str"],
        "probability": pytest.approx(expected["score"], abs=1e-5),
    }
    assert zoo("predict", "run", "no gap").refused("[MASK]")


def test_answers_and_scores_are_the_exports_in_transformers(zoo, tiny_bert):
    Path("squad.json").write_text(json.dumps(data := squad(60)))
    flags = (
        "--from",
        tiny_bert,
        "--data",
        "squad.json",
        "--steps",
        200,
        "--lr",
        0.01,
        "--out",
        "run",
    )
    assert zoo("train", "bert", *flags, *FLAGS).code == 0
    assert check_answers(zoo, Path("run"), data["data"][0]["paragraphs"][-3:], 16)["f1"] > 0.6
    asked = zoo("predict", "exported", "Where?", "--passage", "the films . Bob is in Lima . . .")
    assert asked.out.startswith("Where?: Lima ")
    assert zoo("predict", "run", "Who?").refused("--passage")


@pytest.mark.usefixtures("with_hub")
def test_the_published_models_logits():
    folder = hub.resolve("google-bert/bert-base-uncased")
    texts = ["Paris is the [MASK] of France.", "The keeper climbed the 112 stairs each evening."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, texts[::-1], return_tensors="pt")
    batch["attention_mask"][0, -5:] = 0
    expected = transformers.BertForMaskedLM.from_pretrained(folder)(**batch).logits.detach()
    error = np.abs(outputs(library.load(folder), batch) - expected.numpy()).max()
    print(f"largest difference of the logits: {error:.1e}")
    assert error < 1e-3


@pytest.mark.usefixtures("with_hub")
def test_answers_to_real_questions(zoo, real_data):
    """XQuAD's English file: 40 articles to train on and 8 to score. MiniLM is a small BERT."""
    articles = json.loads(real_data("squad/xquad.en.json").read_text())["data"]
    Path("part.json").write_text(json.dumps({"data": articles[:40]}))
    start = "--from", "sentence-transformers/all-MiniLM-L6-v2", "--data", "part.json"
    flags = "--lr", 2e-4, "--epochs", 1, "--set", "data.validation_share=0", "--out", "run"
    assert zoo("train", "bert", *start, *flags).code == 0
    rest = [each for article in articles[40:] for each in article["paragraphs"]]
    print(scored := check_answers(zoo, Path("run"), rest, 384))
    assert scored["f1"] > 0.1
