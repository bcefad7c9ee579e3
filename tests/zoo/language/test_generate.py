"""Sampling, the decoder, and the commands that use them."""

import io
import json

import numpy as np
import pytest
import torch
import transformers

import engine
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from zoo import ZooError
from zoo.base.errors import NotFiniteError
from zoo.decoding.capacity import Capacity, cache_bytes
from zoo.decoding.sampling import Chooser, Sampler, cut, cut_rare, greedy, read_scores, score
from zoo.generate import Decoder, Sampling, generate
from zoo.loading import load_language

GREEDY = Sampling(temperature=0)
PROMPT = list(b"Once upon a time")


def tokens_of(generation):
    "".join(generation)
    return generation.tokens


@pytest.fixture
def llama(saved):
    return load_language(saved["llama"][0])


def choose(logits, choosers, device="cpu"):
    logits = engine.tensor(logits, device=device)
    return Sampler().choose(logits, greedy(logits), False, choosers).tolist()


def test_each_row_is_cut_as_transformers_cuts_it(rng, device):
    cuts = [(None, 1.0), (1, 1.0), (40, 1.0), (None, 0.9), (None, 1e-9), (40, 0.5), (999, 0.99)]
    logits = 3 * rng.standard_normal((len(cuts), 257), np.float32)
    settings = np.int32([Chooser(Sampling(0.7, *each)).next_settings() for each in cuts])
    ours, settings = (engine.tensor(each, device=device) for each in (logits, settings))
    ours = cut(cut(ours, settings, by_count=True).realize(), settings, by_count=False).numpy()
    for row, found, (top_k, top_p) in zip(logits, ours, cuts, strict=True):
        scores = transformers.TemperatureLogitsWarper(0.7)(None, torch.tensor(row[None]))
        scores = transformers.TopKLogitsWarper(top_k or 257)(None, scores)
        kept = transformers.TopPLogitsWarper(top_p)(None, scores)[0].isfinite()
        np.testing.assert_array_equal(found, np.where(kept, row, -np.inf))


def test_min_p_cuts_as_transformers_cuts(rng, device):
    shares = [0.0, 0.01, 0.3, 1.0]
    logits = 3 * rng.standard_normal((len(shares), 257), np.float32)
    settings = np.int32([Chooser(Sampling(0.7, min_p=each)).next_settings() for each in shares])
    ours = cut_rare(*(engine.tensor(each, device=device) for each in (logits, settings))).numpy()
    for row, found, share in zip(logits, ours, shares, strict=True):
        kept = transformers.MinPLogitsWarper(share)(None, torch.tensor(row[None]) / 0.7)
        np.testing.assert_array_equal(found, np.where(kept[0].isfinite(), row, -np.inf))


def test_tokens_are_drawn_by_their_chances():
    chances = np.zeros(257, np.float32)
    chances[[0, 1, 127, 128, 256]] = 0.1, 0.3, 0.2, 0.25, 0.15
    logits = np.tile(0.5 * np.log(chances, where=chances > 0, out=chances - np.inf), (20_000, 1))
    tokens = choose(logits, [Chooser(Sampling(0.5, seed=1), n) for n in range(20_000)])
    np.testing.assert_allclose(np.bincount(tokens) / 20_000, chances, rtol=0.06)


def test_biases_and_penalties_follow_openais_formula(rng):
    logits = rng.standard_normal((1, 600), np.float32)
    bias = dict(enumerate(rng.uniform(-1, 1, 600)))  # more than one call adds
    chooser = Chooser(Sampling(0, presence_penalty=0.3, frequency_penalty=0.2, logit_bias=bias))
    counts = np.zeros(600)
    for _ in range(20):
        wanted = np.argmax(logits[0] + [*bias.values()] - 0.2 * counts - 0.3 * (counts > 0))
        assert choose(logits, [chooser]) == [wanted]
        chooser.accept(int(wanted))
        counts[wanted] += 1
    assert counts.max() > 1


def test_scores_are_those_of_pytorch(rng, device):
    logits = rng.standard_normal((2, 3001), np.float32)
    logits[1, -25:] += 9  # The likeliest share a block, which is the padded one.
    given = (engine.tensor(each, device=device) for each in (logits, [5, 3000]))
    wanted = torch.tensor(logits).log_softmax(-1)
    for found, row, token in zip(
        read_scores(score(*given), [20, 20]), wanted, (5, 3000), strict=True
    ):
        tokens, values = zip(*found.alternatives, strict=True)
        assert list(tokens) == row.topk(20).indices.tolist()
        np.testing.assert_allclose([found.logprob, *values], row[[token, *tokens]], atol=1e-5)


def test_a_seed_repeats_and_leaves_the_default_generator_alone(llama):
    decoder, state = Decoder(*llama), engine.get_rng_state().tolist()
    first, again, other, free, free_again = (
        tokens_of(decoder.generate(PROMPT, 24, Sampling(2.0, seed=seed)))
        for seed in (1, 1, 2, None, None)
    )
    assert first == again != other
    assert free != free_again
    assert engine.get_rng_state().tolist() == state


def test_all_prompts_and_positions_share_their_plans(llama):
    layer, calls = llama[0].embedding, []
    layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0].shape[1]))
    decoder = Decoder(*llama)
    for length in (5, 1, 33, 34, 100):
        assert tokens_of(decoder.generate([length] * length, 20, GREEDY))
    assert calls == [16, 1, 64]


@pytest.mark.usefixtures("cold")
def test_a_step_does_not_copy_the_cache(llama):
    generation = Decoder(*llama).generate(PROMPT, 40, GREEDY)
    next(generation)
    with engine.profile() as profile:
        assert len(tokens_of(generation)) == 40
    assert profile.peak_bytes < 4 * cache_bytes(llama[0], Capacity(1, 1))  # one layer's keys
    assert profile.compiled == 0


def test_a_shared_start_is_reused_with_the_same_result(llama):
    decoder = Decoder(*llama)
    reply = tokens_of(decoder.generate(PROMPT, 8, GREEDY))
    for prompt in ([*PROMPT, *reply, 7, 8], [*PROMPT[:5], 1, 2], PROMPT[:3]):
        wanted = tokens_of(generate(*llama, prompt, 8, temperature=0))
        assert tokens_of(decoder.generate(prompt, 8, GREEDY)) == wanted


def test_the_cache_grows(llama, saved, rng, monkeypatch):
    monkeypatch.setattr("zoo.generate.RESERVED_TOKENS", 1)
    prompt = rng.integers(0, 256, 250).tolist()
    ours, wanted = references.greedy_tokens(*llama, saved["llama"][1], prompt, 12)
    assert ours == wanted
    assert len(ours) == 12


def test_generation_fills_the_context_and_no_more(saved, rng):
    folder, reference = saved["gpt2"]
    model, tokenizer = load_language(folder)
    prompt = rng.integers(0, 256, 120).tolist()
    ours, wanted = references.greedy_tokens(model, tokenizer, reference, prompt, 8)
    generation = generate(model, tokenizer, prompt, temperature=0)
    assert tokens_of(generation) == ours == wanted
    assert generation.finish_reason == "length"
    assert invoke("generate", folder, "x" * 128).refused("128 tokens", "context of 128")
    assert invoke("generate", folder, "x" * 120, "--max-tokens", 9).refused("--max-tokens 8")


def test_each_end_token_stops(folder, llama):
    free = tokens_of(generate(*llama, PROMPT, 24, temperature=0))
    for end in list(dict.fromkeys(free))[1:3]:
        references.edit_json(folder / "generation_config.json", eos_token_id=[256, end])
        generation = generate(*load_language(folder), PROMPT, 24, temperature=0)
        assert tokens_of(generation) == free[: free.index(end) + 1]
        assert generation.finish_reason == "stop"


def test_a_model_in_training_generates_without_dropout(saved):
    model, tokenizer = load_language(saved["gpt2"][0])
    wanted = tokens_of(generate(model, tokenizer, PROMPT, 8, temperature=0))
    model.train().dropout.p = 0.9
    assert tokens_of(generate(model, tokenizer, PROMPT, 8, temperature=0)) == wanted
    assert model.dropout.training


def test_an_overtaken_generation_is_an_error(llama):
    decoder = Decoder(*llama)
    first, second = (decoder.generate(PROMPT, 40, GREEDY) for _ in range(2))
    next(first), next(second)
    with pytest.raises(ZooError, match="another generation"):
        tokens_of(first)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite(llama, temperature):
    llama[0].norm.weight.data = llama[0].norm.weight * float("nan")
    with pytest.raises(NotFiniteError):
        tokens_of(generate(*llama, PROMPT, 4, temperature))


@pytest.mark.parametrize(("prompt", "phrase"), [([], "empty"), ([1, 257], "token 257")])
def test_a_bad_prompt(llama, prompt, phrase):
    with pytest.raises(ZooError, match=phrase):
        generate(*llama, prompt)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("temperature", -1),
        ("temperature", "nan"),
        ("top-k", -1),
        ("top-p", 0),
        ("top-p", 90),
        ("min-p", 2),
    ],
)
def test_a_bad_option(folder, option, value):
    assert invoke("generate", folder, "Hello", f"--{option}", value).refused(option)


def test_the_command_prints_the_continuation_alone(folder, llama, monkeypatch):
    wanted = "".join(generate(*llama, PROMPT, 24, temperature=0.8, seed=3))
    options = ("--max-tokens", 24, "--seed", 3, "--device", "cpu")
    assert invoke("generate", folder, bytes(PROMPT).decode(), *options).out == wanted + "\n"
    piped = bytes(PROMPT).decode().encode("utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    result = invoke("generate", folder, "-", *options, "--json").json
    assert (result["text"], result["prompt_tokens"]) == (wanted, len(PROMPT))
    assert invoke("generate", folder, "", *options, "--json").json["prompt_tokens"] == 1


def test_a_checkpoints_defaults_hold_where_the_user_is_silent(folder, monkeypatch):
    def command(*options):
        prompt = bytes(PROMPT).decode()
        return invoke("generate", folder, prompt, "--device", "cpu", "--json", *options).json

    def save(**settings):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 256} | settings))

    plain = command("--seed", 1, "--max-tokens", 12)["tokens"]
    letters = {"suppress_tokens": [*range(97), *range(123, 257)]}
    save(do_sample=True, top_k=1, repetition_penalty=1.5, max_new_tokens=12, **letters)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    wanted = theirs.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    loaded = load_language(folder)
    assert command()["tokens"] == tokens_of(generate(*loaded, PROMPT)) == wanted
    assert tokens_of(Decoder(*loaded).generate(PROMPT)) == wanted
    assert command("--top-k", 0, "--temperature", 9, "--seed", 1)["tokens"] != wanted
    assert command("--no-model-defaults", "--seed", 1, "--max-tokens", 12)["tokens"] == plain
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    answer = "".join(generate(*loaded, loaded[1].encode_chat([{"role": "user", "content": "Hi"}])))
    assert invoke("chat", folder, "--device", "cpu").out == answer + "\n"
    text = bytes(wanted).decode()
    save(do_sample=False, repetition_penalty=1.5, stop_strings=[text[5:8]], **letters)
    assert command()["text"] == text.partition(text[5:8])[0]


def test_chat_remembers_until_it_is_reset(folder, llama, monkeypatch):
    def answer(*texts):
        roles = ("system", "user", "assistant", "user")
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return "".join(generate(*llama, llama[1].encode_chat(chat), 8, temperature=0))

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\r\n\nMore\n/reset\nMore\n/exit\nUnread\n"))
    options = ("--temperature", 0, "--max-tokens", 8, "--device", "cpu")
    outcome = invoke("chat", folder, "--system", "Be", *options)
    first = answer("Be", "Hi")
    assert outcome.out == f"{first}\n{answer('Be', 'Hi', first, 'More')}\n{answer('Be', 'More')}\n"
    assert invoke("generate", folder, "Hi", "--chat", *options, "--json").json["prompt_tokens"] > 20
    assert invoke("generate", folder, "Hi", "--system", "Be", *options).out == f"{first}\n"


def test_chat_needs_a_template(folder):
    (folder / "chat_template.jinja").unlink()
    assert invoke("chat", folder).refused("no chat template", "zoo generate")
