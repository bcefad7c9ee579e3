"""Data sets, samplers and the loader, against PyTorch's."""

import collections
import json
import multiprocessing
import os

import numpy as np
import pytest
import torch

import engine
from engine.utils import data

Point = collections.namedtuple("Point", "x y")
TABLE = np.arange(60, dtype=np.float32).reshape(10, 6)
METHODS = [x for x in ("fork", "spawn") if x in multiprocessing.get_all_start_methods()]


def plain(batch):
    """Comparable between the libraries, with the kinds of containers and the dtypes."""
    if isinstance(batch, engine.Tensor | torch.Tensor):
        return str(batch.dtype).split(".")[1], batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return (type(batch), list(map(plain, batch))) if isinstance(batch, list | tuple) else batch


def mixed(library):
    table = library.tensor(TABLE)
    return [
        {
            "slices": (table[n], table.view(-1)[n : n + 4][1:], table[n, 2], table[:, n % 6]),
            "computed": library.from_numpy(TABLE[n]) * 2,
            "plain": [n, n / 2, n > 2, f"text {n}", Point(TABLE[n], np.int16(n))],
        }
        for n in range(7)
    ]


def stream(library):
    class Stream(library.utils.data.IterableDataset):
        def __iter__(self):
            info = library.utils.data.get_worker_info()
            return iter(range(10 * info.id, 13 * info.id + 2) if info else range(7))

        def __len__(self):
            return 7

    return Stream()


def joined(library):
    rows = library.utils.data.TensorDataset(library.tensor(TABLE), library.arange(10))
    return library.utils.data.Subset(rows, [7, 2, 5]) + rows


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (mixed, {"batch_size": 4}),
        (mixed, {"batch_size": None, "sampler": [3, 1]}),
        (joined, {"batch_size": 4, "drop_last": True}),
        (joined, {"batch_sampler": [[0, -1], [4]], "collate_fn": len}),
        (stream, {"batch_size": 3}),
        (stream, {"batch_size": 3, "drop_last": True}),
        (stream, {"batch_size": 2, "num_workers": 2, "persistent_workers": True}),
    ],
)
def test_batches_are_pytorchs(dataset, options):
    if "num_workers" in options:
        if "fork" not in METHODS:
            pytest.skip("a local class reaches only a forked worker")
        options = options | {"multiprocessing_context": "fork"}
    ours, theirs = (x.utils.data.DataLoader(dataset(x), **options) for x in (engine, torch))
    expected = list(map(plain, theirs))
    assert len(ours) == len(theirs)
    for _ in range(2):
        assert list(map(plain, ours)) == expected


def test_pytorchs_own_tensors_become_ours():
    (batch,) = data.DataLoader(torch.tensor(TABLE), batch_size=10)
    assert isinstance(batch, engine.Tensor) and batch.tolist() == TABLE.tolist()


@pytest.mark.parametrize("method", METHODS)
def test_workers_give_the_same_shuffled_batches_and_then_end(method):
    def epoch(**options):
        engine.manual_seed(1)
        return [plain(x) for x in data.DataLoader(joined(engine), 4, shuffle=True, **options)]

    before = set(multiprocessing.active_children())
    assert epoch(num_workers=2, multiprocessing_context=method) == epoch()
    for child in set(multiprocessing.active_children()) - before:
        assert multiprocessing.connection.wait([child.sentinel], 30)


@pytest.mark.skipif("fork" not in METHODS, reason="lambdas reach only a forked worker")
def test_what_happens_in_a_worker():
    def loaded(collate, method="fork"):
        options = {"collate_fn": collate, "multiprocessing_context": method}
        return list(data.DataLoader(range(2), num_workers=2, **options))

    assert len(set(loaded(lambda _: np.random.random()))) == 2
    with pytest.raises(ZeroDivisionError):
        loaded(lambda _: 1 / 0)
    with pytest.raises(engine.EngineError, match="ended unexpectedly"):
        loaded(lambda _: os._exit(1))
    with pytest.raises(engine.EngineError, match="top of a module"):
        loaded(lambda _: 0, "spawn")


def test_shuffling_follows_the_seed_and_changes_with_each_pass():
    def passes(generator=None):
        loader = data.DataLoader(range(20), 20, shuffle=True, generator=generator)
        return [batch.tolist() for _ in range(2) for batch in loader]

    first, second = seeded = passes(engine.Generator().manual_seed(3))
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    engine.manual_seed(3)
    assert passes() == seeded != passes()


def test_samplers_and_splits():
    engine.manual_seed(0)
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 4000)))
    assert counts[1] == 0 and 2900 < counts[2] < 3100
    assert sorted(data.SubsetRandomSampler([5, 9, 2])) == [2, 5, 9]
    assert np.bincount(list(data.RandomSampler(range(5), num_samples=10))).tolist() == [2] * 5
    assert len(set(data.RandomSampler(range(100), replacement=True))) < 80
    for lengths in ([0.5, 0.25, 0.25], [3, 8]):
        ours, theirs = (x.utils.data.random_split(range(11), lengths) for x in (engine, torch))
        assert list(map(len, ours)) == list(map(len, theirs))
        assert sorted(n for part in ours for n in part) == list(range(11))


@pytest.mark.usefixtures("cold")
def test_stacked_windows_take_one_kernel_wherever_they_start(device):
    text, random = engine.arange(500, device=device).realize(), np.random.default_rng(0)
    for turn in range(3):
        starts = random.integers(0, 490, 40)
        with engine.profile() as profile:
            batch = engine.stack([text[n : n + 5] for n in starts], 1).numpy()
        np.testing.assert_array_equal(batch, starts + np.arange(5)[:, None])
        assert profile.kernels == 1 and not (turn and profile.compiled)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: data.DataLoader([1], batch_size=0), "batch_size is 0"),
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), "at most one"),
        (lambda: data.DataLoader(stream(engine), shuffle=True), "its own order"),
        (lambda: data.DataLoader([], shuffle=True), "is empty"),
        (lambda: data.default_collate([TABLE, TABLE[1:]]), r"differ in shape, from \(9, 6\)"),
        (lambda: data.default_collate([[1], [1, 2]]), "differ in length"),
        (lambda: data.default_collate([None]), "a batch of NoneType"),
        (lambda: data.random_split(range(5), [2, 2]), "add up to 5"),
        (lambda: data.TensorDataset(engine.zeros(2), engine.zeros(3)), r"\[2, 3\]"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), "0 or more"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


@pytest.mark.parametrize("workers", [0, *[1] * ("fork" in METHODS)])
def test_a_loader_goes_on_after_a_bad_sample(workers):
    rows = [collections.OrderedDict(x=n) if n != 3 else {} for n in range(6)]
    context = "fork" if workers else None
    batches = iter(data.DataLoader(rows, 2, num_workers=workers, multiprocessing_context=context))
    assert type(next(batches)) is collections.OrderedDict
    with pytest.raises(KeyError):
        next(batches)
    assert [batch["x"].tolist() for batch in batches] == [[4, 5]]


@pytest.mark.parametrize("library", [engine, torch])
def test_a_stream_goes_on_after_an_error_and_its_batch_size_is_fixed(library):
    class Stream(library.utils.data.IterableDataset):
        def __iter__(self):
            return map(json.loads, ["?", "1", "2.5"])

    batches = iter(loader := library.utils.data.DataLoader(Stream(), 2))
    with pytest.raises(json.JSONDecodeError):
        next(batches)
    assert plain(list(batches)) == (list, [("float32", [1, 2.5])])
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 3
    with pytest.raises((ValueError, engine.ShapeError), match="drop_last"):
        library.utils.data.DataLoader(Stream(), None, drop_last=True)
