"""The pages and the scheduler, with no HTTP."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from zoo.base.errors import ZooError
from zoo.decoding.capacity import PAGE, Capacity
from zoo.decoding.continuation import Continuation
from zoo.decoding.pages import Pages
from zoo.decoding.runner import Row, Runner
from zoo.decoding.sampling import Chooser, Sampling
from zoo.decoding.scheduler import TURN, Scheduler


@pytest.fixture(scope="module")
def packing(loaded):
    """A runner that reads several prompts at once."""
    return Runner(loaded[0], loaded[1].vocabulary, Capacity(1024, 192, 3, (64,), piece=8))


@pytest.fixture(params=["in turn", "ahead"])
def server(server, request, monkeypatch):
    """Also as on a GPU, where each step starts before the last one's tokens are read."""
    if request.param == "ahead":
        monkeypatch.setattr(server, "runner", request.getfixturevalue("packing"))
        server.runner.runs_ahead = True
    return server


def sequence(tokens, count, **options):
    return Continuation(list(tokens), count, Chooser(Sampling(temperature=0)), **options)


def run(scheduler, sequences):
    for each in sequences:
        scheduler.add(each)
    for _ in range(sum(each.max_tokens + len(each.tokens) for each in sequences)):
        scheduler.step()
    assert not scheduler.running and not scheduler.waiting
    assert scheduler.pages.available == scheduler.pages.count
    return [each.tokens[each.prompt_length :] for each in sequences]


def cramped(server, pages):
    runner = copy.copy(server.runner)
    runner.capacity = replace(runner.capacity, context=pages * PAGE, pages=pages)
    return Scheduler(runner)


def fill(pages, tokens):
    """Returns how many pages were reused."""
    lease = pages.lease(tokens, len(tokens))
    reused = len(lease.digests)
    pages.publish(lease, tokens, len(tokens))
    pages.release(lease)
    return reused


def test_a_page_is_known_by_all_that_came_before_it():
    pages, (a, b, c) = Pages(8), ([token] * PAGE for token in range(3))
    assert [fill(pages, tokens) for tokens in (a + b, a + b, c + b, a + c, b)] == [0, 2, 0, 1, 0]


def test_the_stalest_sequence_loses_its_end_first():
    pages, (a, b, c) = Pages(4), ([token] * PAGE for token in range(3))
    assert [fill(pages, tokens) for tokens in (a + a, b + b, a + a, c)] == [0, 0, 2, 0]
    assert [fill(pages, tokens) for tokens in (a + a, b + b)] == [2, 1]


def test_a_shared_page_stays_until_its_last_user_leaves():
    pages, tokens = Pages(3), [1] * PAGE
    first, second = pages.lease(tokens, PAGE), pages.lease(tokens, PAGE)
    for lease in (first, second):
        pages.publish(lease, tokens, PAGE)
    assert first.pages == second.pages
    pages.release(first)
    assert pages.lease([2] * 3 * PAGE, 0) is None
    assert second.pages[0] not in pages.lease([2] * 2 * PAGE, 0).pages


def test_sequences_of_any_length_decode_together_as_in_transformers(server, greedy, rng):
    prompts = [rng.integers(0, 256, length).tolist() for length in (1, 2, 16, 17, 33, 150)]
    sequences = [sequence(prompt, 20) for prompt in prompts]
    assert run(Scheduler(server.runner), sequences) == [greedy(prompt, 20) for prompt in prompts]


def test_when_pages_run_out_all_still_finish_with_the_same_results(server, tiny, greedy, rng):
    scheduler, prompts = cramped(server, pages=6), rng.integers(0, 256, (4, 20)).tolist()
    sequences = [
        sequence(each, 6 * PAGE - 20, alternatives=0, prompt_scores=[]) for each in prompts
    ]
    assert run(scheduler, sequences) == [greedy(prompt, 6 * PAGE - 20) for prompt in prompts]
    assert scheduler.preemptions
    for each in sequences:
        tokens = torch.tensor(each.tokens)
        wanted = tiny[1](tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        found = [score.logprob for score in each.prompt_scores + each.scores]
        np.testing.assert_allclose(found, wanted[:, 0].detach(), atol=1e-4)


def test_sequences_that_come_and_go_leave_the_others_as_they_were(server, greedy, rng):
    prompts = rng.integers(0, 256, (4, 5)).tolist()
    wanted = [greedy(prompt, 24) for prompt in prompts]
    ended = sequence(prompts[0], 24, end_tokens=[wanted[0][6]])
    cancelled, short, late = (
        sequence(each, n) for each, n in zip(prompts[1:], (24, 15, 24), strict=True)
    )
    scheduler = Scheduler(server.runner)
    for each in (ended, cancelled, short):
        scheduler.add(each)
    for _ in range(9):
        scheduler.step()
    scheduler.remove(cancelled)
    assert run(scheduler, [late]) == [wanted[3]]
    assert ended.tokens[5:] == wanted[0][: wanted[0].index(wanted[0][6]) + 1]
    assert (cancelled.tokens[5:], short.tokens[5:]) == (wanted[1][:9], wanted[2][:15])


def test_a_long_prompt_does_not_hold_up_those_that_decode(server):
    scheduler, short, long = Scheduler(server.runner), sequence([1], 99), sequence([2] * 400, 1)
    scheduler.add(short), scheduler.add(long)
    while not long.finish_reason:
        assert short in scheduler.step()
    assert short.generated >= 400 // 64


def test_choices_of_one_prompt_read_it_once(server, rng):
    prompt = rng.integers(0, 256, 4 * PAGE + 1).tolist()
    sequences = [sequence(prompt, 4) for _ in range(3)]
    first, *others = run(Scheduler(server.runner), sequences)
    assert others == [first, first]
    assert [each.reused for each in sequences] == [0, 4 * PAGE, 4 * PAGE]


def test_under_load_each_step_is_under_way_before_it_is_asked_for(packing, monkeypatch, rng):
    """Prompts that wait are read together, and newcomers join a step without stopping it."""
    scheduler, calls = Scheduler(packing), []
    monkeypatch.setattr(packing, "runs_ahead", True)
    for name in ("prefill", "decode"):
        real = getattr(packing, name)
        monkeypatch.setattr(packing, name, lambda *x, real=real: calls.append(x) or real(*x))
    run(scheduler, [sequence(rng.integers(0, 256, 9).tolist(), 5 + n) for n in range(8)])
    (first,), (_,), *later = calls
    steps = [call for call in later if isinstance(call[0][0], Row)]
    assert len(first) == 3 and len(steps) > 20 and all(len(call) == 2 for call in steps)


@pytest.mark.parametrize("method", ["allowed", "accept"])
def test_a_failing_constraint_ends_only_its_own_sequence(server, greedy, method):
    def fail(*_):
        raise ZooError("too complex")

    methods = {"allowed": lambda *_: b"\xff" * 36, "accept": lambda *_: None, method: fail}
    failing, other = sequence([1, 2], 4), sequence([3, 4], 4)
    failing.chooser.constraint = type("Constraint", (), methods)()
    assert run(Scheduler(server.runner), [failing, other]) == [[], greedy([3, 4], 4)]
    assert str(failing.error) == "too complex"


def test_a_late_mask_holds_up_only_its_own_sequence(server, greedy):
    answers = iter([b"\xff" * 36] * 2 + [None] * 8 + [b"\xff" * 36] * 2)
    methods = {"allowed": lambda *_: next(answers), "accept": lambda *_: None}
    slow, other, scheduler = sequence([1, 2], 4), sequence([3, 4], 8), Scheduler(server.runner)
    slow.chooser.constraint = type("Constraint", (), methods)()
    scheduler.add(slow), scheduler.add(other)
    for _ in range(8):
        scheduler.step()
    assert (slow.generated, other.tokens[2:]) == (2, greedy([3, 4], 8))
    for _ in range(4):
        scheduler.step()
    assert slow.tokens[2:] == greedy([1, 2], 4)


@pytest.mark.parametrize("owner", ["client", "request"])
def test_a_newcomer_gets_a_slot_from_one_that_has_them_all(server, greedy, owner):
    scheduler, many = Scheduler(server.runner), [sequence([1, 2], 12) for _ in range(9)]
    for each in many:
        scheduler.add(each)
    scheduler.step()
    scheduler.add(newcomer := sequence([3, 4], 3, **{owner: "another"}))
    for _ in range(4):
        scheduler.step()
    assert newcomer.tokens[2:] == greedy([3, 4], 3)
    while not scheduler.is_idle:
        scheduler.step()
    assert [each.tokens[2:] for each in many] == [greedy([1, 2], 12)] * 9
    assert scheduler.preemptions == 1


def test_more_clients_than_slots_take_turns(server):
    scheduler = Scheduler(server.runner)
    sequences = [sequence([1], 2 * TURN, client=number) for number in range(4)]
    for each in sequences:
        scheduler.add(each)
    for _ in range(TURN + 8):
        scheduler.step()
    assert all(each.generated for each in sequences)


def test_slots_that_wait_for_masks_go_to_another_client(server):
    scheduler, last = Scheduler(server.runner), sequence([1], 1, client="last")
    for number in range(3):
        scheduler.add(stuck := sequence([1], 1, client=number))
        stuck.chooser.constraint = type("Constraint", (), {"allowed": lambda *_: None})()
    scheduler.add(last)
    for _ in range(TURN):
        scheduler.step()
    assert last.finish_reason


def test_a_long_prompt_does_not_hold_up_another_clients(server):
    scheduler, long, short = Scheduler(server.runner), sequence([2] * 900, 1), sequence([1] * 9, 1)
    short.client = "another"
    scheduler.add(long), scheduler.add(short)
    for _ in range(3):
        scheduler.step()
    assert short.finish_reason and long.unread


def test_clients_in_a_cramped_cache_all_finish_rightly(server, greedy, rng):
    scheduler, prompts = cramped(server, pages=5), rng.integers(0, 256, (3, 30)).tolist()
    wanted = [greedy(prompt, 30) for prompt in prompts]
    sequences = [
        sequence(prompts[number % 3], 30, client=rng.integers(3), request=rng.integers(2))
        for number in range(12)
    ]
    assert run(scheduler, sequences) == wanted * 4
