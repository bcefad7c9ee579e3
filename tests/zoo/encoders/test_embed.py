"""`zoo embed`, against sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import engine
import zoo as library
from tests.zoo.agreement import assert_close
from tests.zoo.encoders import samples
from tests.zoo.images import samples as images
from tests.zoo.images.conftest import write_photos
from tests.zoo.language import references
from tests.zoo.language.references import edit_json
from zoo.models.embedder import POOLINGS

TEXTS = ["Ann is in Rome, and in a film.", "film", "rome, ann"]


def sentence_model(*arguments, **options):
    from sentence_transformers import SentenceTransformer  # It is slow to import.

    return SentenceTransformer(*arguments, **options)


def write_older_files(folder, pooling):
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    listed = [{"type": f"sentence_transformers.models.{x}", "path": path} for x, path in modules]
    Path(folder, "1_Pooling").mkdir()
    Path(folder, "modules.json").write_text(json.dumps(listed))
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(pooling))


def test_the_first_token_is_normalized_also_after_an_export(zoo):
    reference = samples.save("model", "distilbert", "none")
    write_older_files("model", {"pooling_mode_cls_token": True})
    encoded = samples.tokenizer("distilbert")(TEXTS, padding=True, return_tensors="pt")
    expected = torch.nn.functional.normalize(reference(**encoded).last_hidden_state[:, 0])
    assert_close(zoo("embed", "model", *TEXTS, "--json").json["embeddings"], expected)
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert zoo("export", "model", "--out=out").code == 0
    assert zoo("embed", "out", "texts.txt", "--out=vectors.npy", "--batch-size=2").code == 0
    assert_close(np.load("vectors.npy"), expected)
    assert "folder" not in zoo("embed", "out", "", *TEXTS[1:]).err
    assert zoo("embed", "out", "a", "--batch-size=0").refused("batch_size must be from 1")
    edit_json(Path("out/1_Pooling/config.json"), pooling_mode="median")
    assert zoo("embed", "out", "a").refused("pooling_mode is 'median'")


def test_only_a_language_model_is_quantized(zoo):
    references.save(references.llama_config(), "model")
    found = zoo("embed", "model", "film", "--quantize=int4", "--json").json["embeddings"]
    tokens = engine.tensor([library.load_tokenizer("model").encode("film")])
    wanted, plain = (
        library.load("model", quantize=x).features(tokens)[:, -1] for x in ("int4", None)
    )
    assert_close(found, wanted.detach().numpy())
    assert not np.allclose(found, plain.detach().numpy(), atol=1e-3)
    samples.save("encoder", "distilbert", "none")
    assert zoo("embed", "encoder", "a", "--quantize=int8").refused("for language models")
    assert zoo("embed", "encoder", "a", "--out=a.parquet").refused("end in .npy, .csv")


def test_an_input_that_cannot_be_read_keeps_its_place(zoo):
    samples.save("model", "distilbert", "none")
    first, last = zoo("embed", "model", "ann", "film", "--json").json["embeddings"]
    Path("a.csv").write_text("id,text\n1,ann\n2,\n3,film\n")

    def printed(*flags):
        outcome = zoo("embed", "model", "a.csv", *flags)
        assert outcome.code == 1 and "1 of 3 inputs have no result: a.csv, line 3" in outcome.err
        return outcome.out.splitlines()

    fault = "a.csv, line 3: it has no text."
    lines = map(json.loads, printed("--format=jsonl"))
    assert [each.get("embedding") or each["error"] for each in lines] == [first, fault, last]
    assert json.loads(printed("--json")[0]) == {"embeddings": [first, None, last]}
    assert printed("--format=csv")[2] == "2," + "," * 17 + f'"{fault}"'
    assert printed()[1] == f"error: {fault}"
    assert printed("--out=a.npy") == [] and np.load("a.npy").dtype == np.float32
    np.testing.assert_array_equal(np.load("a.npy"), [first, [np.nan] * 16, last])
    Path("a.csv").write_text("id,text\n2,\n")
    assert zoo("embed", "model", "a.csv").refused("line 2: it has no text")


@pytest.mark.exhaustive
@pytest.mark.parametrize("includes_prompt", [True, False])
def test_every_pooling_with_a_dense_layer_a_prompt_and_limits(zoo, includes_prompt):
    from sentence_transformers.sentence_transformer import modules

    samples.save("base", "mpnet", "none")
    steps = [
        modules.Transformer("base", max_seq_length=16),
        modules.Pooling(16, list(POOLINGS), include_prompt=includes_prompt),
        modules.Dense(16 * len(POOLINGS), 12),
        modules.Normalize(),
    ]
    prompts = {"query": "ann ", "document": "film, "}
    theirs = sentence_model(
        modules=steps, prompts=prompts, default_prompt_name="query", truncate_dim=8
    )
    theirs.save("model", create_model_card=False)
    for flags, options in (
        ([], {}),
        (["--prompt=document"], {"prompt_name": "document"}),
        (["--prompt=rome "], {"prompt": "rome "}),
    ):
        outcome = zoo("embed", "model", *TEXTS, *flags, "--json")
        assert_close(outcome.json["embeddings"], theirs.encode(TEXTS, **options))
        assert "limit of 16 tokens: 1" in outcome.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["roberta", "llama"])
def test_a_plain_model_is_pooled_as_sentence_transformers_would(zoo, kind):
    if kind == "llama":
        references.save(references.llama_config(), "model")
        Path("model/chat_template.jinja").unlink()  # It would make a chat of each text.
    else:
        samples.save("model", kind, "tokens")
    theirs = sentence_model("model")
    theirs.tokenizer.pad_token = theirs.tokenizer.pad_token or theirs.tokenizer.eos_token
    expected = theirs.encode(TEXTS, batch_size=1)
    assert_close(zoo("embed", "model", *TEXTS, "--json").json["embeddings"], expected)


@pytest.mark.exhaustive
def test_an_untied_language_model_that_was_saved_with_no_head(zoo):
    references.save(references.llama_config(tie_word_embeddings=False), "base")
    Path("base/chat_template.jinja").unlink()
    theirs = sentence_model("base")
    theirs.tokenizer.pad_token = theirs.tokenizer.eos_token
    theirs.save("model", create_model_card=False)
    assert "made for vectors" in zoo("export", "model", "--out=out").err
    for folder in ("model", "out"):
        found = zoo("embed", folder, *TEXTS, "--json").json["embeddings"]
        assert_close(found, theirs.encode(TEXTS, batch_size=1))


@pytest.mark.exhaustive
def test_the_other_places_of_a_limit_and_the_settings_that_are_refused(zoo):
    samples.save("model", "roberta", "none", tie_word_embeddings=False)
    sentence_model("model").save("model", create_model_card=False)
    Path("model/sentence_bert_config.json").unlink()
    older = Path("model/sentence_roberta_config.json")
    for table in ({}, {"tokenizer_args": {"model_max_length": 12}}):
        older.write_text(json.dumps({"max_seq_length": 8} | table))
        found = zoo("embed", "model", *TEXTS, "--json").json["embeddings"]
        assert_close(found, sentence_model("model").encode(TEXTS))
    edit_json(Path("model/tokenizer_config.json"), truncation_side="left")
    found = zoo("embed", "model", *TEXTS, "--json").json["embeddings"]
    assert_close(found, sentence_model("model").encode(TEXTS))
    for key in ("config_args", "processing_kwargs", "tokenizer_args"):
        older.write_text(json.dumps({key: {"other": 1}}))
        assert zoo("embed", "model", "a").refused("other")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["dinov2", "convnext"])
def test_a_picture_gives_its_features(zoo, kind):
    reference = images.save("model", kind, 0)
    paths = sorted(write_photos(Path("photos"), 1).rglob("*.jpg"))[:2]
    processor = transformers.BitImageProcessorPil.from_pretrained("model")
    pixels = np.stack(processor([Image.open(path) for path in paths]).pixel_values)
    found = zoo("embed", "model", *paths, "--json").json["embeddings"]
    assert_close(found, images.outputs_of(reference, pixels))
    Path("bad.jpg").write_bytes(paths[0].read_bytes()[:50])
    outcome = zoo("embed", "model", paths[0], "bad.jpg", paths[1], "--json")
    assert (outcome.code, json.loads(outcome.out)["embeddings"]) == (1, [found[0], None, found[1]])
    assert zoo("embed", "model", "bad.jpg").refused("bad.jpg")
    assert zoo("predict", "model", paths[0]).refused("zoo embed")


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_published_embedders_give_sentence_transformers_vectors(with_hub, zoo, name):
    texts = [*TEXTS, "Zoë went to 東京. " * 80]
    ours, theirs = zoo("embed", name, *texts, "--json").json, sentence_model(name).encode(texts)
    print(f"{name}: within {abs(ours['embeddings'] - theirs).max():.1e}")
    assert_close(ours["embeddings"], theirs, 1e-5)
