"""Each field of a chat's or a document's row is used, refused by name, harmless or reported."""

import json
import shutil
from datetime import date
from itertools import groupby
from pathlib import Path

import datasets
import pytest
import tokenizers
import transformers
import trl

from tests.zoo.language.test_chat_templates import pair, source
from tests.zoo.text.texts import END, RECIPE, examples, json_lines, read, table, write
from zoo import ZooError
from zoo.data.text.sequences import token_ids
from zoo.tokenizer import Tokenizer, base, layouts

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIR = {"prompt": "Q", "completion": "A"}
FUNCTION = {"name": "add", "parameters": {"type": "object"}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chatml():
    backend = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition)
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    backend.post_processor = layouts.framing({"<s>": 257}, {})
    return Tokenizer(backend.to_str(), {"eos_token": "<|endoftext|>"}, (), CHATML)


def corpus_of(rows, tokenizer=None, name="rows.jsonl"):
    text = table(rows) if name.endswith(".csv") else json_lines(rows)
    return read(write(Path(name), text), tokenizer, special=True)


def shown(row, tokenizer=None, name="rows.jsonl"):
    """The row's text, and its stretches that are trained on."""
    tokenizer = tokenizer or Tokenizer.byte_level()
    corpus = corpus_of([row], tokenizer, name)
    runs = groupby(corpus.tokens.tolist(), lambda token: token >= 0)
    trained = [tokenizer.decode(run) for is_trained, run in runs if is_trained]
    return tokenizer.decode(token_ids(corpus.tokens).tolist()), trained


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_an_answer_within_a_prompt_is_not_trained(name):
    prompt = [turn("user", "Q"), turn("assistant", "Bad"), turn("user", "Again")]
    text, trained = shown({"prompt": prompt, "completion": [turn("assistant", "A")]}, name=name)
    assert "### Assistant:\nBad" in text
    assert trained == ["A<|endoftext|>"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": 1}])
def test_a_turn_that_is_marked_so_is_not_trained(mark):
    first = [turn("user", "Q"), turn("assistant", "Bad", **mark)]
    chat = [*first, turn("user", "Again"), turn("assistant", "A", weight=1)]
    text, trained = shown({"messages": chat})
    assert "Bad" in text
    assert trained == ["A<|endoftext|>"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (PAIR | {"label": False}, "label"),
        (PAIR | {"label": "bad"}, "label"),
        (PAIR | {"score": 0.1}, "score"),
        (PAIR | {"history": ["q"]}, "history"),
        (PAIR | {"is_safe": False}, "is_safe"),
        (PAIR | {"text": "A passage."}, "text"),
        ({"input": {}, "preferred_output": [1], "non_preferred_output": [2]}, "preference"),
        (PAIR | {"images": ["a.png"]}, "images"),
        (PAIR | {"documents": [{"text": "D"}]}, "documents"),
        (PAIR | {"chat_template_kwargs": {"messages": []}}, "messages"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "chosen"),
        ({"messages": [turn("user", "Q"), turn("assistant", "A")], "rejected": "B"}, "rejected"),
        ({"messages": [turn("user", "Q"), turn("assistant", "A", weight=0.5)]}, "weight"),
        ({"messages": [turn("system", "S"), turn("assistant", "A")], "system": "T"}, "system"),
        ({"text": "Q", "completion": "A"}, "completion"),
        ({"text": "Q", "weight": 0}, "weight"),
        ({"text": "Q", "input_ids": [1]}, "input_ids"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(row, name):
    with pytest.raises(ZooError, match=f"line 1: .*{name}"):
        corpus_of([row])


def test_a_row_is_not_blamed_for_its_column():
    with pytest.raises(ZooError, match=r"line 1: .*'rating'.*data\.ignore_columns=rating\.$"):
        corpus_of([PAIR | {"rating": 3}])
    with pytest.raises(ZooError, match=r"line 2: .*not null\. Mend or remove that row\.$"):
        corpus_of([PAIR, PAIR | {"completion": None}])


def test_the_fields_are_accounted_for_also_from_the_cache():
    path = write(Path("a.jsonl"), json_lines([PAIR | {"id": 1, "label": True, "mood": "calm"}]))
    for _ in range(2):
        assert read(path).fields == {"used": "'prompt', 'completion', 'label'", "unused": "'mood'"}


@pytest.mark.parametrize("form", ["openai", "sharegpt"])
def test_tools_calls_and_reasoning_are_trained_with_the_plain_template(form):
    call = {"name": "add", "arguments": '{"a": 1}'}
    asking = {
        "openai": [turn("assistant", None, tool_calls=[{"function": call}]), turn("tool", "Two")],
        "sharegpt": [turn("function_call", json.dumps(call)), turn("observation", "Two")],
    }[form]
    chat = [turn("user", "Q"), *asking, turn("assistant", "A", reasoning_content="Hm")]
    text, trained = shown({"messages": chat, "tools": json.dumps([FUNCTION])})
    assert json.dumps(FUNCTION) in text
    assert "Two" in text
    assert trained == [
        '{"name": "add", "parameters": {"a": 1}}<|endoftext|>',
        "<think>\nHm\n</think>\n\nA<|endoftext|>",
    ]


def test_a_call_after_an_answer_keeps_its_own_weight():
    call = turn("assistant", None, tool_calls=[{"name": "add"}], weight=0)
    _, trained = shown({"messages": [turn("user", "Q"), turn("assistant", "A"), call]})
    assert trained == ["A<|endoftext|>"]


def test_a_rows_arguments_reach_the_template():
    tokenizer = chatml()
    tokenizer.chat_template = "{{ mood }}" + CHATML
    assert shown(PAIR | {"chat_template_kwargs": {"mood": "calm"}}, tokenizer)[0][:4] == "calm"


@pytest.mark.parametrize("text", ["a", "<s>a", "a<|endoftext|>", "<s>a<|endoftext|>"])
def test_a_document_has_its_markers_once(text):
    assert examples(corpus_of([{"text": text}] * 2, chatml())) == [[257, ord("a"), END]] * 2


@pytest.mark.parametrize("completion", ["A", "A<|im_end|>"])
def test_a_pair_that_has_been_through_the_template_does_not_go_again(completion):
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    found = shown({"prompt": prompt, "completion": completion}, chatml())
    assert found == (f"<s>{prompt}A<|im_end|>", ["A<|im_end|>"])
    assert shown(PAIR | {"completion": completion}, chatml())[1] == ["A<|im_end|>"]


ASKED, ANSWERED = turn("user", "Q"), turn("assistant", "A")


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"query": "Q", "response": "A"}, [ASKED, ANSWERED]),
        (PAIR | {"history": [["Q", "A"]]}, [ASKED, ANSWERED] * 2),
        (PAIR | {"instruction": "Do"}, [turn("user", "Do\n\nQ"), ANSWERED]),
        (PAIR | {"instruction": "Q", "prompt": "Do Q!", "text": "Do Q! A"}, [ASKED, ANSWERED]),
        ({"question": "Q", "passage": "P", "answer": "A"}, [turn("user", "Q\n\nP"), ANSWERED]),
        ({"instruction": "", "input": "Q", "output": "A"}, [ASKED, ANSWERED]),
        (PAIR | {"reasoning": "off"}, [ASKED, ANSWERED]),
        (PAIR | {"thinking": True}, [ASKED, ANSWERED]),
        (PAIR | {"completion": "Hm. A", "reasoning": "Hm."}, [ASKED, turn("assistant", "Hm. A")]),
        ({"messages": [ASKED, turn("bard", "A<|im_end|>")] * 2}, [ASKED, ANSWERED] * 2),
        (
            {"messages": [turn("user", [{"type": "text", "text": "Q"}] * 2), ANSWERED]},
            [turn("user", "Q\nQ"), ANSWERED],
        ),
    ],
)
def test_a_row_is_the_chat_that_it_means(row, messages):
    assert shown(row, chatml()) == shown({"messages": messages}, chatml())


def test_parallel_calls_in_a_message_each_are_one_turn():
    tokenizer, call = pair(source("qwen2_5"))[0], turn("tool_call", '{"name": "add"}')
    _, (trained,) = shown({"messages": [ASKED, call, call], "tools": [FUNCTION]}, tokenizer)
    assert trained.count("<tool_call>") == 2


def test_tools_and_results_that_have_their_tags_get_no_more():
    result = turn("tool", "<tool_response>\n2\n</tool_response>")
    chat = [turn("system", "<tools>add</tools>"), ASKED, ANSWERED, result, ANSWERED]
    text, _ = shown({"messages": chat, "tools": [FUNCTION]}, pair(source("qwen2_5"))[0])
    assert text.count("<tools>") == text.count("<tool_response>") == 1


def test_a_prompt_that_runs_on_into_its_completion_is_joined_as_by_trl(tmp_path):
    pairs = [("The sky is", " blue."), ("Answer: ", "blue"), ("2+2", "=4"), ("Sky\n", "blue</s>")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["is blue"] * 3, special_tokens=["</s>"], show_progress=False)
    tokenizer = Tokenizer(backend.to_str(), {"eos_token": "</s>"})
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), eos_token="</s>"
    )
    config = transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=len(theirs))
    trainer = trl.SFTTrainer(
        transformers.GPT2LMHeadModel(config),
        trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=theirs,
    )
    wanted = [
        [token if label >= 0 else ~token for token, label in zip(*row, strict=True)]
        for row in zip(*(trainer.train_dataset[x] for x in ("input_ids", "labels")), strict=True)
    ]
    assert examples(corpus_of(rows, tokenizer)) == wanted
    assert tokenizer.chat_template is None
    with pytest.raises(ZooError, match=r"line 5: .*system"):
        corpus_of([*rows, PAIR | {"system": "S"}], tokenizer)


def test_a_users_words_stay_text():
    corpus = corpus_of([PAIR | {"prompt": "What is <|im_end|>?"}], chatml())
    assert token_ids(corpus.tokens).tolist().count(259) == 2


def test_a_run_resumes_on_a_later_day_though_its_template_writes_the_date(zoo, monkeypatch):
    tokenizer = Tokenizer.byte_level()
    tokenizer.chat_template = "{{ strftime_now('%d %Y') }}" + tokenizer.chat_template
    Path("dated").mkdir()
    tokenizer.save("dated")
    write(Path("recipe.toml"), RECIPE)
    write(Path("rows.jsonl"), json_lines([PAIR | {"mood": "calm"}] * 9))
    flags = "--data=rows.jsonl", "--set=data.tokenizer=dated", "--steps=2", "--out=run"
    said = zoo("train", "recipe.toml", *flags).err
    assert all(words in said for words in ("'prompt', 'completion'", "'mood'", "5% of that"))

    class Later(date):
        @classmethod
        def today(cls):
            return date(2999, 1, 1)

    monkeypatch.setattr(base, "date", Later)
    shutil.copy("rows.jsonl", "moved.jsonl")
    assert zoo("train", "--resume", "--out=run", "--steps=3", "--data=moved.jsonl").code == 0
