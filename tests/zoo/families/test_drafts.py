"""Speculative decoding gives the tokens of plain decoding, on every kind of cache."""

import itertools
from types import SimpleNamespace

import pytest

import zoo
from tests.zoo.families import samples
from tests.zoo.families.samples import SCALINGS, each
from tests.zoo.families.test_caches import assert_scored_alike
from zoo.base.errors import ZooError
from zoo.decoding.capacity import Capacity
from zoo.decoding.continuation import Continuation
from zoo.decoding.drafts import Lookup, SmallModel, drafter_for
from zoo.decoding.runner import Runner
from zoo.decoding.sampling import Chooser, Sampling
from zoo.decoding.scheduler import Scheduler

SEEDED = Sampling(seed=1)
PENALIZED = Sampling(seed=1, repetition_penalty=1.5, frequency_penalty=0.5, min_tokens=9)


class Oracle(Lookup):
    """It knows each reply, and spoils every few tokens of it."""

    def __init__(self, replies):
        super().__init__()
        self.replies, self.gaps = replies, itertools.cycle([15, 0, 4, 1, 9])

    def chance(self, sequence):
        return 0.99

    def propose(self, counts):
        drafts = {}
        for sequence, count in counts.items():
            reply = self.replies[tuple(sequence.tokens[: sequence.prompt_length])]
            drafts[sequence], gap = reply[len(sequence.tokens) :][:count], next(self.gaps)
            drafts[sequence][gap : gap + 1] = [x ^ 1 for x in drafts[sequence][gap : gap + 1]]
        return drafts


def runner_of(folder, slots=2):
    return Runner(zoo.load(folder), 257, Capacity(160, 24, slots, (16,), drafted=16))


def continued(scheduler, prompts, count, sampling=SEEDED):
    sequences = [Continuation(list(x), count, Chooser(sampling), alternatives=0) for x in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    steps = sum(1 for _ in iter(lambda: scheduler.step() is None or scheduler.is_idle, True))
    assert scheduler.pages.available == scheduler.pages.count
    return sequences, steps + 1


def check_drafts(runner, reference, drafter_of, rng, sampling=SEEDED):
    """Two share a start and a batch. A third goes on from the pages of one of them."""
    start = rng.integers(0, 256, 50).tolist()
    prompts, plain = [[*start[:35], 1, 2], start], Scheduler(runner)
    wanted = continued(plain, prompts, 21, sampling)[0]
    prompts.append([*wanted[1].tokens, 3])
    (last,), plain_steps = continued(plain, prompts[2:], 40, sampling)
    replies = {tuple(x): y.tokens for x, y in zip(prompts, [*wanted, last], strict=True)}
    scheduler = Scheduler(runner, drafter_of(replies))
    found = continued(scheduler, prompts[:2], 21, sampling)[0]
    (later,), steps = continued(scheduler, prompts[2:], 40, sampling)
    assert [x.tokens for x in (*found, later)] == list(replies.values())
    assert later.reused >= 48 and steps < plain_steps / 2
    assert_scored_alike(later, reference)
    return scheduler.speculation


@pytest.mark.parametrize("runs_ahead", each([False, True], [True]))
@pytest.mark.parametrize("name", each(["Llama", "Mistral", "Gemma4", "Qwen3.5"], ["Mistral"]))
def test_wrong_guesses_leave_no_trace(sample, name, runs_ahead, rng):
    folder, reference = sample(name)
    (runner := runner_of(folder)).runs_ahead = runs_ahead
    speculation = check_drafts(runner, reference, Oracle, rng)
    assert 0 < speculation.right < speculation.guessed


@pytest.mark.exhaustive
def test_penalties_count_the_guesses_before_a_token(sample, rng):
    folder, reference = sample("Llama")
    check_drafts(runner_of(folder), reference, Oracle, rng, PENALIZED)


@pytest.mark.parametrize("name", each(["Llama", "Mistral", "Qwen3.5"], ["Mistral"]))
def test_a_model_that_drafts_for_itself_is_always_right(sample, name, rng):
    """So its own cache is right, and it draws with the same random numbers."""
    folder, reference = sample(name)
    drafter = SmallModel(runner_of(folder), cost=0.0)
    drafter.chance, asks = lambda sequence: max(asks(sequence), 0.99), drafter.chance
    speculation = check_drafts(runner_of(folder), reference, lambda _: drafter, rng)
    assert speculation.right == speculation.guessed > 30


@pytest.mark.exhaustive
def test_another_family_can_draft(sample, rng):
    runner, prompt = runner_of(sample("Llama")[0]), rng.integers(0, 256, 40).tolist()
    drafter = drafter_for(zoo.load(sample("Qwen3.5")[0]), runner)
    drafter.cost, scheduler = 0.0, Scheduler(runner, drafter)
    (found,), (wanted,) = (continued(x, [prompt], 30)[0] for x in (scheduler, Scheduler(runner)))
    assert found.tokens == wanted.tokens and scheduler.speculation.guessed


@pytest.mark.exhaustive
def test_a_draft_ends_where_the_sequence_must_be_read_again(tmp_path, rng):
    samples.save(samples.configure("Llama", rope_parameters=SCALINGS["longrope"]), tmp_path)
    runner, prompt = runner_of(tmp_path), rng.integers(0, 256, 26).tolist()
    (wanted,), _ = continued(Scheduler(runner), [prompt], 20)
    (found,), _ = continued(Scheduler(runner, Oracle({tuple(prompt): wanted.tokens})), [prompt], 20)
    assert found.tokens == wanted.tokens
    assert_scored_alike(found, samples.load(tmp_path))


def test_lookup_follows_the_longest_match_and_learns_its_odds():
    def guess(tokens, prompt):
        lookup, sequence = Lookup(), Continuation(tokens[:prompt], 99, Chooser(Sampling()))
        sequence.tokens = tokens
        chance = lookup.chance(sequence)
        return chance, chance and lookup.propose({sequence: 3})[sequence]

    assert guess([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], 13)[1] == [4, 5, 6]
    assert guess([8, 1, 2, 1, 2], 5)[1] == [1, 2, 1]
    assert guess([1, 2, 3, 2], 4) == (0, 0)
    text, misleading = list(range(40)), [x for n in range(10, 30) for x in (1, 2, n)]
    assert guess(text + text[:30], 40)[0] > 0.85 and guess([*misleading, 1, 2], 1)[0] < 0.2


def test_a_draft_model_that_is_too_large_to_pay_is_reported(sample, caplog):
    runner = runner_of(sample("Mistral")[0])
    assert drafter_for(runner.model, runner).cost == 1 and "seldom be worth" in caplog.text


def test_a_draft_model_needs_the_main_ones_tokens(sample):
    model = zoo.load(sample("Mistral")[0])
    with pytest.raises(ZooError, match="or pass --draft lookup"):
        drafter_for(model, SimpleNamespace(vocabulary=10**6, model=model))
