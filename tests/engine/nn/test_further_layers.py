"""The rarer layers, computed weights and averaged models, each against PyTorch's."""

import copy

import numpy as np
import pytest
import torch

import engine
from engine import nn
from tests.engine.oracle import agree, assert_same, sample, to_engine

exhaustive = pytest.mark.exhaustive
SIGNS, CLASSES = torch.tensor([1.0, -1.0, 1.0]), torch.tensor([0, 3, 1])
LISTED = torch.tensor([[1, 2, -1, 0], [3, -1, 0, 0], [0, 1, 2, 3]])
ROWS = (3, 4)
# A layer's name, its settings, and its inputs, where a tuple is a shape to fill
LAYERS = [
    ("Fold", ((4, 5), (2, 3), (2, 1), 1, (1, 2)), [(2, 12, 12)]),
    ("Unfold", ((2, 3), (2, 1), 1, (1, 2)), [(2, 2, 4, 5)]),
    ("MaxUnpool1d", (2,), [(1, 1, 3), torch.tensor([[[1, 2, 5]]])]),
    ("MaxUnpool2d", (2,), [(1, 1, 1, 2), torch.tensor([[[[4, 3]]]])]),
    ("MaxUnpool3d", (2,), [(1, 1, 1, 1, 2), torch.tensor([[[[[12, 3]]]]])]),
    ("ChannelShuffle", (2,), [(1, 6, 2)]),
    ("LocalResponseNorm", (2, 0.5), [(1, 5, 2)]),
    ("Softshrink", (1.0,), [ROWS]),
    ("Hardshrink", (1.0,), [ROWS]),
    ("Tanhshrink", (), [ROWS]),
    ("MarginRankingLoss", (0.5,), [(3,), (3,), SIGNS]),
    ("HingeEmbeddingLoss", (2.0,), [(3,), SIGNS]),
    ("CosineEmbeddingLoss", (0.1,), [ROWS, ROWS, SIGNS]),
    ("SoftMarginLoss", (), [(3,), SIGNS]),
    ("MultiMarginLoss", (2, 0.5), [ROWS, CLASSES]),
    ("MultiLabelMarginLoss", (), [ROWS, LISTED]),
    ("MultiLabelSoftMarginLoss", (), [ROWS, ROWS]),
    ("TripletMarginLoss", (2.0, 1.0, 1e-6, True), [ROWS] * 3),
    ("TripletMarginWithDistanceLoss", (), [ROWS] * 3),
    ("PoissonNLLLoss", (), [ROWS, ROWS]),
    ("GaussianNLLLoss", (), [ROWS, ROWS, torch.ones(3)]),
]


@exhaustive
@pytest.mark.parametrize(("name", "settings", "inputs"), LAYERS, ids=[x[0] for x in LAYERS])
def test_layers(device, name, settings, inputs):
    rng = np.random.default_rng(0)
    inputs = [sample(rng, x) if isinstance(x, tuple) else x for x in inputs]

    def program(lib, *tensors):
        given = [x.detach() if name == "SoftMarginLoss" and n else x for n, x in enumerate(tensors)]
        return getattr(lib.nn, name)(*settings)(*given)

    agree(device, program, *inputs)


@exhaustive
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "size", "corners"),
    [("bilinear", (3, 4), False), ("bicubic", (3, 4), True), ("bilinear", (2, 3, 2), True)],
)
def test_a_spatial_transformer(device, mode, size, corners, padding):
    def program(lib, image, theta):
        grid = lib.nn.functional.affine_grid(theta, (2, 2, *size), corners)
        return lib.nn.functional.grid_sample(image, grid, mode, padding, corners)

    rng, rank = np.random.default_rng(0), len(size)
    image = sample(rng, (2, 2, 4, 5, 3)[: rank + 2], torch.float64)
    agree(device, program, image, sample(rng, (2, rank, rank + 1), torch.float64, -1, 1))


@exhaustive
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_with_repeats_an_empty_target_and_one_too_long(device, joined):
    targets, lengths = torch.tensor([[1, 1, 2], [3, 0, 0], [0, 0, 0], [2, 2, 2]]), (3, 1, 0, 3)
    targets = targets[targets > 0] if joined else targets

    def program(lib, scores, targets):
        loss = lib.nn.CTCLoss(zero_infinity=True)
        return loss(scores.log_softmax(2), targets, (6, 4, 3, 4), lengths)

    agree(device, program, sample(np.random.default_rng(0), (6, 4, 4)), targets, jit=not joined)


@exhaustive
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_padding_and_an_empty_one(device, mode):
    def program(lib, table, indices, offsets):
        layer = lib.nn.EmbeddingBag.from_pretrained(table.detach(), mode=mode, padding_idx=2)
        bags = lib.nn.functional.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2)
        return bags, layer(indices, offsets)

    table = sample(np.random.default_rng(0), (5, 3))
    agree(device, program, table, torch.tensor([1, 2, 4, 4, 0, 2]), torch.tensor([0, 2, 2, 5]))


def test_bad_offsets_and_lengths_are_named():
    with pytest.raises(engine.ShapeError, match="offsets must start at 0"):
        nn.EmbeddingBag(3, 2)(engine.tensor([0, 1]), engine.tensor([1])).tolist()
    with pytest.raises(engine.ShapeError, match="a length must lie"):
        nn.CTCLoss()(engine.zeros(2, 1, 3), engine.tensor([[1]]), [3], [1]).item()


@exhaustive
def test_gumbel_softmax_draws_each_class_by_its_probability(device):
    engine.manual_seed(0)
    logits = engine.tensor([0.1, 0.2, 0.7], device=device).log().requires_grad_()
    drawn = nn.functional.gumbel_softmax(logits.expand(4000, 3), hard=True)
    assert set(drawn.flatten().tolist()) == {0, 1}
    assert drawn.mean(0).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.03)
    drawn[:, 0].sum().backward()
    assert logits.grad.sign().tolist() == [1, -1, -1]


def _load(ours, theirs):
    ours.load_state_dict({key: to_engine(x) for key, x in theirs.state_dict().items()})


def _assert_same_state(ours, theirs):
    for key, expected in theirs.state_dict().items():
        assert_same(ours.state_dict()[key], expected, 1e-4, key)


@pytest.mark.parametrize(
    ("name", "is_new"),
    [
        ("weight_norm", False),
        pytest.param("weight_norm", True, marks=exhaustive),
        pytest.param("spectral_norm", False, marks=exhaustive),
        pytest.param("spectral_norm", True, marks=exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights_train_as_pytorchs(name, is_new):
    def made(lib):
        home = lib.nn.utils.parametrizations if is_new else lib.nn.utils
        return getattr(home, name)(lib.nn.Linear(3, 2))

    def step(layer, optimizer, x):
        optimizer.zero_grad()
        (layer(x) * layer(x + 1)).mean().backward()
        optimizer.step()

    torch.manual_seed(0)
    ours, theirs, x = copy.deepcopy(made(engine)), made(torch), torch.randn(4, 3)
    _load(ours, theirs)
    own, other = engine.optim.SGD(ours.parameters(), 0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    jitted = engine.jit(lambda x: step(ours, own, x))
    for _ in range(3):
        jitted(to_engine(x))
        step(theirs, other, x)
    _assert_same_state(ours, theirs)
    if not is_new:
        getattr(nn.utils, f"remove_{name}")(ours)
        getattr(torch.nn.utils, f"remove_{name}")(theirs)
        assert type(ours) is nn.Linear and set(ours.state_dict()) == {"weight", "bias"}
        _assert_same_state(ours, theirs)


@pytest.mark.parametrize("is_ema", [pytest.param(False, marks=exhaustive), True])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_averaged_models_and_their_schedule(is_ema):
    def program(lib):
        swa, model, rates = lib.optim.swa_utils, lib.nn.BatchNorm1d(2), []
        mean = swa.AveragedModel(
            model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9) if is_ema else None
        )
        schedule = swa.SWALR(lib.optim.SGD(model.parameters(), 0.1), 0.02, anneal_epochs=3)
        for step in range(5):
            lib.nn.init.constant_(model.weight, step)
            mean.update_parameters(model)
            schedule.step()
            rates += schedule.get_last_lr()
        swa.update_bn([lib.arange(6.0).view(3, 2) * n for n in (1, 2)], mean)
        return mean, rates

    (ours, rates), (theirs, expected) = program(engine), program(torch)
    assert rates == pytest.approx(expected)
    _assert_same_state(ours, theirs)
