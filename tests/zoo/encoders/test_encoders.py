"""Every encoder with every head, against transformers."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers

import engine
import zoo as library
from tests.zoo.agreement import assert_close, assert_same_gradients, usually
from tests.zoo.encoders import samples
from tests.zoo.language.references import edit_json
from zoo.data.text.padding import marked_row, pad_rows
from zoo.models import FAMILIES, families_of

TYPES = [FAMILIES[name].model_types[0] for name in families_of("encoder")]
TEXTS = ["Ann is in Rome, an old film?", "a  film "]


def batch(length=12, padding=1):
    tokens = np.random.default_rng(0).integers(5, samples.VOCABULARY, (2, length))
    mask = np.arange(length) < np.array([[length], [length - 3]])
    return np.where(mask, tokens, padding), mask.astype(np.int64)


def outputs_of(reference, tokens, mask, **more):
    found = reference(torch.tensor(tokens), attention_mask=torch.tensor(mask), **more)
    if "start_logits" in found:
        return torch.stack([found.start_logits, found.end_logits], 2)
    return found.logits if "logits" in found else found.last_hidden_state


def both(folder, reference, tokens, mask):
    """Our model, its outputs and the reference's, with those of padding set to zero."""
    model, expected = library.load(folder), outputs_of(reference, tokens, mask)
    outputs = model(engine.tensor(tokens), engine.tensor(mask))
    if expected.ndim == 2:
        return model, outputs, expected
    real = mask[:, :, None].astype(np.float32)
    return model, outputs * engine.tensor(real), expected * torch.tensor(real)


@pytest.mark.parametrize(
    ("family", "head"),
    usually(product(TYPES, samples.HEADS), ("roberta", "tokens"), ("modernbert", "classes")),
)
def test_a_head_gives_transformers_outputs_and_goes_back(zoo, family, head):
    reference, inputs = samples.save("saved", family, head), batch()
    with engine.no_grad():
        model, outputs, expected = both("saved", reference, *inputs)
    assert model.config.head == head
    assert_close(outputs, expected)
    assert zoo("export", "saved", "--out", "out").code == 0
    assert_close(outputs_of(samples.load("out", head), *inputs), outputs_of(reference, *inputs))


@pytest.mark.parametrize("family", usually(TYPES, "mpnet"))
def test_gradients_are_transformers(family):
    reference = samples.save("saved", family, "classes")
    model, outputs, expected = both("saved", reference, *batch())
    assert_same_gradients(model, outputs, reference, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("head", ["tokens", "multilabel", "tags"])
@pytest.mark.parametrize("family", families_of("encoder"))
def test_a_model_built_in_code_goes_to_transformers(family, head):
    kind, labels = FAMILIES[family], () if head == "tokens" else ("a", "b")
    config = kind.config(samples.VOCABULARY, 16, 1, 2, 16, 24, head=head, labels=labels)
    library.save(kind.model(config), "out")
    assert library.load("out").config.to_hub() == config.to_hub()
    assert samples.load("out", head).config.problem_type == config.to_hub().get("problem_type")


@pytest.mark.exhaustive
def test_mpnet_has_every_distance_in_its_bucket():
    reference = samples.save("saved", "mpnet", "none")
    with engine.no_grad():
        assert_close(*both("saved", reference, *batch(140))[1:])


@pytest.mark.exhaustive
def test_robertas_positions_follow_the_padding_token():
    reference = samples.save("saved", "roberta", "none", pad_token_id=4)
    tokens, mask = (each[:, ::-1].copy() for each in batch(padding=4))
    with engine.no_grad():
        model, outputs, expected = both("saved", reference, tokens, mask)
    assert_close(outputs, expected)
    assert model.config.context == 160 - 5


@pytest.mark.parametrize("family", TYPES)
def test_a_pair_is_marked_as_transformers_marks_it(family):
    samples.save("saved", family, "none")
    ours = library.load_tokenizer("saved")
    theirs = transformers.AutoTokenizer.from_pretrained("saved")
    assert ours.encode(TEXTS[0]) == theirs(TEXTS[0]).input_ids
    for context, theirs.truncation_side in ((64, "left"), (12, "left"), (12, "right")):
        sides = ours.encode_batch(TEXTS, start=False)
        marks, keeps_ends = (ours.opening, ours.separator), theirs.truncation_side == "left"
        row, _ = marked_row(sides, *marks, context, ours.joint, keeps_ends)
        expected = theirs(*TEXTS, truncation=True, max_length=context)
        assert row.tokens.tolist() == expected.input_ids
        if family == "bert":
            segments = pad_rows([row], 1, context)["segments"][0, : len(row.tokens)]
            assert segments.tolist() == expected.token_type_ids


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("roberta", "position_embedding_type", "relative_key"),
        ("roberta", "pad_token_id", None),
        ("distilbert", "activation", "mish"),
        ("distilbert", "architectures", ["DistilBertForMultipleChoice"]),
        ("mpnet", "relative_attention_num_buckets", 64),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "layer_types", ["full_attention"]),
        ("modernbert", "rope_scaling", {"rope_type": "yarn", "factor": 2}),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, family, key, value):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(library.ZooError, match=key):
        library.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilbert-base-uncased", "tokens"),
        ("FacebookAI/roberta-base", "tokens"),
        ("FacebookAI/xlm-roberta-base", "tokens"),
        ("dslim/bert-base-NER", "tags"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classes"),
        ("distilbert/distilbert-base-cased-distilled-squad", "spans"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "scores"),
        ("sentence-transformers/all-mpnet-base-v2", "none"),
    ],
)
def test_published_encoders_give_transformers_outputs(with_hub, name, head):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(name), library.load_tokenizer(name)
    texts = [*TEXTS, f"Zoë  went to {theirs.mask_token} , 東京 in 2024!\nOK"]
    encoded = theirs(texts, padding=True, return_tensors="np")
    assert ours.encode_batch(texts) == theirs(texts).input_ids
    reference = samples.HEADS[head][0].from_pretrained(name)
    with engine.no_grad(), torch.no_grad():
        model, outputs, expected = both(name, reference, encoded.input_ids, encoded.attention_mask)
    assert model.config.head == head
    print(f"{name}: within {abs(outputs.numpy() - expected.numpy()).max():.1e}")
    assert_close(outputs, expected)
