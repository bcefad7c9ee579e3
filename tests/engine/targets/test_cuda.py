"""The CUDA runtime: its errors on a stand-in for the driver's library, and the rest on a GPU."""

import ctypes
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import engine
from engine.frontend.repeats import forget_plans
from engine.runtime.device import Span
from engine.runtime.group.group import Group
from engine.runtime.plan import Exchange, Launch, Output, Plan
from engine.targets import registry
from engine.targets.nvidia import runtime
from engine.targets.nvidia.runtime import driver, links
from engine.targets.nvidia.runtime.device import CudaDevice
from engine.targets.nvidia.runtime.hazards import predecessors
from engine.targets.nvidia.runtime.modules import Modules
from tests.engine.oracle import to_engine, to_torch

CARD = "cuda:0"
needs_card = pytest.mark.skipif(CARD not in engine.devices(), reason="there is no NVIDIA GPU")


class Library:
    """Answers the driver's questions about itself and its card. All else does nothing."""

    def __init__(self, version=13000, capability=(9, 0), start=0):
        self.version, self.start = version, start
        self.attributes = {75: capability[0], 76: capability[1], 16: 100, 97: 99 * 1024}

    def __getattr__(self, name):
        def function(*args):
            if name == "cuDriverGetVersion":
                args[0]._obj.value = self.version
            if name == "cuDeviceGetAttribute":
                args[0]._obj.value = self.attributes[args[1]]
            return self.start if name == "cuInit" else 0

        return function


def open_card(**facts):
    return CudaDevice(CARD, 0, driver.Driver(Library(**facts)))


def test_a_missing_driver_is_named(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(engine.DeviceError, match="no NVIDIA driver"):
        driver.load_driver.__wrapped__()


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"version": 10020}, r"supports CUDA 10\.2.*install a newer"),
        ({"version": 12000}, r"needs 12\.3"),
        ({"capability": (7, 0)}, r"capability 7\.0.*needs 7\.5"),
        ({"start": 100}, "CUDA_VISIBLE_DEVICES"),
        ({"start": 803}, "does not start"),
    ],
)
def test_an_unusable_card_gets_a_remedy(monkeypatch, facts, message):
    monkeypatch.delenv("ENGINE_TARGET", raising=False)
    with pytest.raises(engine.DeviceError, match=message):
        open_card(**facts)


class Cards(Library):
    """A machine with a card of each of these capabilities."""

    def __init__(self, *capabilities):
        super().__init__()
        self.cuDeviceGetCount = self.answering(lambda: len(capabilities))
        self.cuDeviceGet = self.answering(lambda index: index)
        self.cuDeviceGetAttribute = self.answering(
            lambda kind, card: Library(capability=capabilities[card]).attributes[kind]
        )

    @staticmethod
    def answering(answer):
        def function(result, *args):
            result._obj.value = answer(*args)
            return 0

        return function


def test_a_card_that_is_too_old_is_not_offered(monkeypatch):
    monkeypatch.setattr(runtime, "load_driver", lambda: driver.Driver(Cards((7, 0))))
    assert not engine.cuda.is_available() and CARD not in engine.devices()
    assert "capability 7.0" in engine.missing_devices()["cuda"]
    monkeypatch.setattr(runtime, "load_driver", lambda: driver.Driver(Cards((7, 0), (8, 6))))
    assert engine.cuda.device_count() == 1
    assert runtime.open_device(CARD, 0).describe()["compute capability"] == "8.6"


@pytest.mark.parametrize(
    ("capability", "limit", "processor"),
    [
        *(((9, 0), "", "sm_90a"), ((9, 0), "sm_80", "sm_80"), ((9, 0), "sm_75", "sm_75")),
        *(((7, 5), "", "sm_75"), ((8, 6), "sm_89", "sm_80"), ((12, 0), "", "sm_89")),
    ],
)
def test_the_instructions_follow_the_card_and_the_limit(monkeypatch, capability, limit, processor):
    monkeypatch.setenv("ENGINE_TARGET", limit)
    assert open_card(capability=capability).target.processor == processor


@needs_card
@pytest.mark.parametrize("nbytes", [1, 4097, 21 << 20])
def test_an_upload_is_taken_at_once(rng, nbytes):
    device, array = registry.get(CARD), rng.integers(0, 256, nbytes, np.uint8)
    memory, expected = device.upload(array), array.copy()
    array[:] = 0
    np.testing.assert_array_equal(device.download(memory, [nbytes], array.dtype), expected)


@needs_card
def test_a_graph_follows_its_inputs_outputs_and_workspace(rng):
    chain = engine.jit(lambda a, b: (a @ b).clamp(-1, 1) @ b)
    arrays = rng.integers(-1, 2, (6, 2, 256, 256)).astype("float32")
    kept, results = [], []
    for turn, pair in enumerate(arrays):
        kept += [engine.tensor(x, dtype=engine.bfloat16, device=CARD) for x in pair]
        results.append(chain(*kept[-2:]))
        if turn == 3:
            engine.empty_cache()
            kept.append(engine.tensor(pair[0], dtype=engine.bfloat16, device=CARD))
    for (a, b), result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result.float().cpu().numpy(), (a @ b).clip(-1, 1) @ b)


@needs_card
def test_the_card_works_on_after_running_out_of_memory():
    with pytest.raises(engine.OutOfMemoryError):
        registry.get(CARD).allocate(1 << 45)
    assert engine.arange(5, device=CARD).sum().item() == 10


@needs_card
def test_any_thread_can_use_the_card():
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda n: engine.arange(n, device=CARD).sum().item(), range(2, 10)))
    assert sums == [n * (n - 1) // 2 for n in range(2, 10)]


@needs_card
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")
def test_pytorch_can_share_the_card():
    theirs = torch.arange(5, device=CARD)
    assert engine.arange(5, device=CARD).sum().item() == theirs.sum().item() == 10


@needs_card
def test_machine_code_is_assembled_once(monkeypatch, tmp_path):
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    ptx = b".version 7.1\n.target sm_80\n.address_size 64\n.visible .entry kernel_main() { ret; }"
    context = registry.get(CARD).context
    first = Modules(context, "card", 0)
    assert first.functions([ptx, ptx]) == first.functions([ptx]) * 2
    with pytest.raises(engine.CompileError, match="rejected"):
        first.functions([ptx.replace(b"ret;", b"nonsense;")])
    monkeypatch.delattr(Modules, "_assemble")
    assert all(Modules(context, "card", 0).functions([ptx]))


@needs_card
@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter", "all_gather", "shift"])
def test_nccl_with_one_rank_gives_back_what_it_gets(kind):
    card, values = registry.get(CARD), np.arange(1000, dtype=np.float32)
    ends = links.connect(Group(CARD, registry.get, None, links.SUMS))
    (link,) = (ends or pytest.skip("NCCL is absent; install zoo[nccl]"))[0].axes
    operand, result = (Span(card.upload(x), 0, values.nbytes) for x in (values, values * 0))
    link.wait(
        link.start(Exchange(kind, "float32", (values.nbytes,) * 2, 0, 1), [operand], [result])
    )
    assert (card.download(result.memory, values.shape, values.dtype) == values).all()


def order_of(*launches, offsets=(), sizes=()):
    """Each launch is (slots read, slots written). Slots 0 to 2 are the caller's."""
    calls = tuple(Launch("", 0, 1, 1, 0, (*r, *w), (), (), 0, 0, written=w) for r, w in launches)
    return predecessors(Plan((), calls, 1, (Output(1, None),), offsets, 0, sizes=sizes))


def test_readers_run_side_by_side_and_a_writer_waits_for_them():
    launches = ((0,), (3,)), ((0,), (4,)), ((3, 4), (1,)), ((1,), (0,))
    assert order_of(*launches, offsets=(0, 256), sizes=(256, 256)) == [[], [], [1, 0], [2]]


def test_a_temporary_waits_for_those_whose_memory_it_takes():
    launches = ((0,), (3,)), ((3,), (1,)), ((0,), (4,))
    assert order_of(*launches, offsets=(0, 256), sizes=(257, 8)) == [[], [0], [1]]


def test_long_launches_keep_their_order_and_a_short_one_starts_beside_the_last():
    flops = [10**11, 10**11, 10**11, 1]
    calls = tuple(
        Launch("", 0, 1, 1, 0, (n,), (), (), x, 0, written=(n,)) for n, x in enumerate(flops)
    )
    assert predecessors(Plan((), calls, 4, (), (), 0)) == [[], [0], [1], [1]]


def test_launches_keep_their_order_where_the_plan_names_no_writes():
    assert order_of(((0,), ()), ((1,), ()), ((0,), ())) == [[], [0], [1]]


@needs_card
def test_a_result_is_read_while_later_plans_run():
    slow = engine.jit(lambda x: [x := (x @ x).tanh() for _ in range(20)][-1])
    step, x = engine.jit(lambda x: x + 1), engine.randn(2048, 2048, device=CARD)
    count = engine.tensor([0], device=CARD)
    for number in range(1, 6):
        slow(x)
        count = step(count)
        later = step(count), slow(x)
        assert (count.item(), later[0].item()) == (number, number + 1)


@needs_card
def test_a_fault_is_raised_by_a_result_that_was_overtaken():
    x = engine.tensor([1.0, 2.0], device=CARD)
    picked = engine.jit(lambda x, index: x[index])(x, engine.tensor([5], device=CARD))
    engine.jit(lambda x: x + 1)(x)
    with pytest.raises(engine.OutOfRangeError):
        picked.item()


@needs_card
def test_kernels_that_no_plan_has_are_unloaded_after_they_ran(monkeypatch):
    monkeypatch.setattr("engine.targets.nvidia.runtime.modules._MAX_UNUSED", 0)
    x, results = engine.ones(2048, 2048, dtype=engine.bfloat16, device=CARD).realize(), []
    for rows in (256, 512, 1024, 256):
        results.append((x[:rows] @ x).float().mean().realize())
        forget_plans()
    assert [each.item() for each in results] == [2048] * 4
    assert len(registry.get(CARD)._modules._unused) < 8


def test_bfloat16_is_known_of_each_card_without_opening_it(monkeypatch):
    monkeypatch.setattr(runtime, "load_driver", lambda: driver.Driver(Cards((7, 5), (8, 6))))
    monkeypatch.delenv("ENGINE_TARGET", raising=False)
    assert [engine.cuda.is_bf16_supported(False, index) for index in (0, 1)] == [False, True]


@needs_card
def test_arithmetic_on_pairs_of_bfloat16_rounds_as_pytorch_does(rng):
    bits = torch.from_numpy(rng.integers(-(2**15), 2**15, (2, 1 << 20), dtype="int16"))
    x, y = bits.view(torch.bfloat16)
    ours = to_engine([x, y], CARD)
    for op in (operator.add, operator.sub, operator.mul):
        torch.testing.assert_close(to_torch(op(*ours)), op(x, y), rtol=0, atol=0, equal_nan=True)
