"""Windows, recurrent states and rotations that follow the length, through the scheduler."""

import numpy as np
import pytest
import torch

import engine
import zoo
from tests.zoo.families import samples
from tests.zoo.families.samples import SAMPLES, SCALINGS, each
from zoo import hub
from zoo.decoding.capacity import PAGE, Capacity, RecentKeys, RecentStates, cache_bytes
from zoo.decoding.continuation import Continuation
from zoo.decoding.pages import Pages
from zoo.decoding.runner import Runner
from zoo.decoding.sampling import Chooser, Sampling
from zoo.decoding.scheduler import Scheduler
from zoo.models import FAMILIES


def scheduler_of(folder, runs_ahead=False, pages=24):
    runner = Runner(zoo.load(folder), 257, Capacity(160, pages, slots=2, chunks=(16,)))
    runner.runs_ahead = runs_ahead
    return Scheduler(runner)


def continued(scheduler, prompts, count):
    """Tokens are drawn, since a random model's likeliest ones hardly depend on its cache."""
    choosers = (Chooser(Sampling(seed=number)) for number in range(len(prompts)))
    sequences = [Continuation(list(x), count, next(choosers), alternatives=0) for x in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.is_idle:
        scheduler.step()
    return sequences


@torch.no_grad()
def assert_scored_alike(sequence, reference, rereads=True):
    """transformers reads each start of the sequence whole, or else goes on from its own cache."""
    tokens, wanted, cache = torch.tensor([sequence.tokens]), [], None
    for end in range(sequence.prompt_length, len(sequence.tokens)):
        if rereads:
            logits = reference(tokens[:, :end], use_cache=False).logits
        else:
            output = reference(
                tokens[:, end - 1 if cache else 0 : end], cache=cache, use_cache=True
            )
            logits, cache = output.logits, output.cache
        wanted.append(logits[0, -1].log_softmax(-1)[tokens[0, end]].item())
    np.testing.assert_allclose([score.logprob for score in sequence.scores], wanted, atol=3e-4)


@pytest.mark.parametrize("name", each(SAMPLES, ["Qwen3.5"]))
@pytest.mark.parametrize("runs_ahead", each([False, True], [True]))
def test_sequences_share_a_batch_and_go_on_from_earlier_ones(sample, name, runs_ahead, rng):
    folder, reference = sample(name)
    scheduler, start = scheduler_of(folder, runs_ahead), rng.integers(0, 256, 75).tolist()
    first = continued(scheduler, [start[:1], start[:20], [*start[:35], 1, 2], start], 22)
    (later,) = continued(scheduler, [[*first[-1].tokens, 3, 4, 5]], 5)
    for sequence in (*first, later):
        assert_scored_alike(sequence, reference)
    assert later.reused == 96


@pytest.mark.parametrize("name", each(["Mistral", "Qwen3.5"]))
def test_a_sequence_that_gives_way_comes_back_the_same(sample, name, rng):
    folder, reference = sample(name)
    scheduler = scheduler_of(folder, pages=10)
    for sequence in continued(scheduler, rng.integers(0, 256, (2, 60)).tolist(), 40):
        assert_scored_alike(sequence, reference)
    assert scheduler.preemptions


def test_a_block_with_a_window_keeps_only_that():
    """Of Gemma 3 1B's 26 blocks, 4 see the whole context, and the others 512 tokens."""
    model = hub.outline(FAMILIES["Gemma3"].config.preset("1b"))
    token = 2 * 256 * 4
    size = cache_bytes(model, Capacity(32768, 32768 // PAGE))
    assert size == token * (4 * 32768 + 22 * (512 + 256 + PAGE))


@pytest.mark.parametrize("recent", [RecentKeys(20, 4, 12), RecentStates(8)], ids=["keys", "states"])
def test_a_recent_page_holds_the_tokens_that_it_is_read_for(recent, rng):
    """The cache is played by a dictionary of the tokens that each page was last written for."""
    pages, written, running, reuses = Pages(64, recent), {}, [], 0
    for _ in range(2000):
        if len(running) < 3:
            tokens = np.repeat(rng.integers(0, 2, 6), PAGE)[: rng.integers(2, 96)].tolist()
            lease = pages.lease(tokens, len(tokens) - 1)
            running.append([tokens, lease, len(lease.digests) * PAGE])
            reuses += bool(lease.digests)
        tokens, lease, start = sequence = running[rng.integers(len(running))]
        sequence[2] = end = min(start + rng.choice([1, 7, PAGE]), len(tokens))
        pages.slide(lease, start, end)
        for number in recent.needed(start, start):
            assert written[lease.recent[number]] == tokens[: min((number + 1) * PAGE, start)]
        for number, page in lease.recent.items():
            is_keys = isinstance(recent, RecentKeys)
            if number >= start // PAGE if is_keys else number == (end - 1) // PAGE:
                written[page] = tokens[: min((number + 1) * PAGE, end)]
        pages.publish(lease, tokens, end)
        if end == len(tokens):
            pages.release(lease)
            running.remove(sequence)
    assert reuses > 20


@pytest.mark.parametrize("kind", each(SCALINGS))
def test_each_rotary_scaling(kind, tmp_path, rng):
    """One sequence grows out of the original context of 32 tokens, and one starts beyond it."""
    context = {"max_position_embeddings": 32} if kind == "dynamic" else {}
    config = samples.configure("Llama", rope_parameters=SCALINGS[kind], **context)
    samples.save(config, tmp_path / "model")
    zoo.save(zoo.load(tmp_path / "model"), tmp_path / "out", zoo.Tokenizer.byte_level())
    start, scheduler = rng.integers(0, 256, 50).tolist(), scheduler_of(tmp_path / "out")
    for sequence in continued(scheduler, [start[:26], start], 12):
        reference = samples.load(tmp_path / "model")  # A dynamic one remembers its longest text.
        assert_scored_alike(sequence, reference, rereads=kind != "dynamic")
    ours = scheduler.runner.model(engine.tensor([start])).detach().numpy()
    wanted = samples.logits_of(samples.load(tmp_path / "out"), [start])
    np.testing.assert_allclose(ours, wanted, atol=2e-4)
