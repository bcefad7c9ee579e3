"""Losses against PyTorch."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import OutOfRangeError, ShapeError
from tests.engine.nn.agreement import FLOATS, check, seeded

REDUCTIONS = ("mean", "sum", "none")
SHAPES = [(13, 10), (5, 7, 3), (2, 3, 5, 2), (11,), (3, 131)]


def labels_for(shape):
    if len(shape) == 1:
        return np.array(3)
    return seeded(shape).integers(0, shape[1], (shape[0], *shape[2:]))


def class_weights(shape):
    return seeded().uniform(0.5, 2, shape[min(1, len(shape) - 1)])


@pytest.mark.parametrize("seed", range(20))
def test_cross_entropy_of_labels(device, seed):
    shape, random = SHAPES[seed % 5], seeded(seed)
    settings = {"reduction": REDUCTIONS[seed % 3], "label_smoothing": 0.2 * (seed % 2)}
    labels = labels_for(shape)
    if labels.ndim and random.integers(3):
        labels.flat[1] = settings["ignore_index"] = int(random.choice([-100, 1]))
    arguments = [shape, labels, *([class_weights(shape)] if random.integers(2) else [])]

    def loss(F, *tensors):
        return F.cross_entropy(*tensors, **settings)

    dtype = FLOATS[seed // 5]
    check(loss, arguments, device, dtype, fixed=[2], view=seed % 3 == 0, jit=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(5))
def test_cross_entropy_of_probabilities(device, seed):
    shape = SHAPES[seed]
    settings = {"reduction": REDUCTIONS[seed % 3], "label_smoothing": 0.1 * (seed % 2)}
    weights = [class_weights(shape)] if seed < 3 else []
    arguments = [shape, seeded().uniform(0, 1, shape), *weights]
    check(lambda F, *tensors: F.cross_entropy(*tensors, **settings), arguments, device, fixed=[2])


@pytest.mark.parametrize("seed", range(4))
def test_nll_loss(device, seed):
    shape = SHAPES[seed]
    arguments = [shape, labels_for(shape), *([class_weights(shape)] if seed % 2 else [])]
    settings = {"reduction": REDUCTIONS[seed % 3], "ignore_index": 2}
    check(lambda F, *tensors: F.nll_loss(*tensors, **settings), arguments, device, fixed=[2])


def test_cross_entropy_to_second_order(device):
    def loss(F, *tensors):
        return F.cross_entropy(*tensors, label_smoothing=0.1, ignore_index=2)

    arguments = [(13, 10), labels_for((13, 10)), class_weights((13, 10))]
    check(loss, arguments, device, "float64", fixed=[2], order=2)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("low", "smoothing"), [(-1e9, 0.1), (-np.inf, 0.0)])
def test_cross_entropy_with_masked_logits(device, low, smoothing, jit):
    logits = 50 * seeded().standard_normal((4, 6))
    logits[:, 4:] = low

    def loss(F, x, labels):
        return F.cross_entropy(x, labels, label_smoothing=smoothing)

    check(loss, [logits, np.array([0, -100, 3, 1])], device, jit=jit)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("labels", [np.full(3, -100), np.zeros(0, int)], ids=["ignored", "empty"])
def test_cross_entropy_of_no_examples(device, labels, reduction):
    arguments = [(len(labels), 4), labels]
    check(lambda F, x, y: F.cross_entropy(x, y, reduction=reduction), arguments, device)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("label", [4, -1, 2**32])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_label_out_of_range_is_named(device, loss, label, jit):
    logits, run = engine.eye(2, 4, device=device), engine.jit(loss) if jit else loss
    with pytest.raises(OutOfRangeError, match=str(label)):
        run(logits, engine.tensor([0, label], device=device)).item()
    assert np.isfinite(run(logits, engine.tensor([0, 3], device=device)).item())


def test_narrow_labels_are_not_mistaken_for_the_ignored_one(device):
    labels = engine.tensor([156], dtype=engine.uint8, device=device)  # -100 in eight bits
    loss = F.cross_entropy(engine.zeros(1, 200, device=device), labels)
    assert loss.item() == pytest.approx(np.log(200))


SHAPE = (5, 7)
CHANCES = [seeded(n).uniform(0.05, 0.95, SHAPE) for n in range(3)]
PAIRED = {
    "mse": (lambda F, x, y, **k: F.mse_loss(x, y, **k), [SHAPE, SHAPE]),
    "l1": (lambda F, x, y, **k: F.l1_loss(x, y, **k), [SHAPE, SHAPE]),
    "weighted l1": (lambda F, x, y, w, **k: F.l1_loss(x, y, weight=w, **k), CHANCES),
    "smooth l1": (lambda F, x, y, **k: F.smooth_l1_loss(x, y, beta=0.7, **k), [SHAPE, SHAPE]),
    "sharp l1": (lambda F, x, y, **k: F.smooth_l1_loss(x, y, beta=0.0, **k), [SHAPE, SHAPE]),
    "huber": (lambda F, x, y, **k: F.huber_loss(x, y, delta=0.7, **k), [SHAPE, SHAPE]),
    "bce": (lambda F, x, y, w, **k: F.binary_cross_entropy(x, y, w, **k), CHANCES),
    "bce with logits": (
        lambda F, x, y, w, **k: F.binary_cross_entropy_with_logits(x, y, w, pos_weight=w[0], **k),
        [100 * (CHANCES[0] - 0.5) ** 3, *CHANCES[1:]],
    ),
    "kl": (lambda F, x, y, **k: F.kl_div(x, y, **k), [SHAPE, CHANCES[0]]),
    "kl of logs": (lambda F, x, y, **k: F.kl_div(x, y, log_target=True, **k), [SHAPE, SHAPE]),
}


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("mean", "float32"), ("sum", "bfloat16"), ("none", "float64")]
)
@pytest.mark.parametrize("name", PAIRED)
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_losses_of_pairs(device, name, reduction, dtype):
    loss, arguments = PAIRED[name]
    check(lambda *given: loss(*given, reduction=reduction), arguments, device, dtype, fixed=[2])


def test_certain_probabilities_give_finite_losses(device):
    def losses(F, x, y):
        return F.binary_cross_entropy(x, y), F.kl_div(x, y, reduction="batchmean")

    check(losses, [np.array([0.0, 1, 0, 1]), np.array([0.0, 0, 1, 1])], device, fixed=[1])


def test_a_broadcast_target_is_warned_of():
    with pytest.warns(UserWarning, match=r"\[3, 1\], but got \[3\]"):
        assert F.mse_loss(engine.zeros(3, 1), engine.zeros(3), reduction="none").shape == (3, 3)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x, y: F.cross_entropy(x, y.float()), "integer labels"),
        (lambda x, y: F.cross_entropy(x.t(), y), r"labels of shape \[3\]"),
        (lambda x, y: F.cross_entropy(x, y, x[:, 0]), "each of the 3 classes"),
        (lambda x, y: F.cross_entropy(x, y, label_smoothing=1.5), "from 0 to 1"),
        (lambda x, y: F.cross_entropy(x, x, ignore_index=0), "holds probabilities"),
        (lambda x, y: F.cross_entropy(x, y, reduction="max"), "'mean', 'sum', 'none'"),
        (lambda x, y: F.binary_cross_entropy_with_logits(x, x[0]), "input's shape"),
        (lambda x, y: F.huber_loss(x, x, delta=0), "delta"),
    ],
)
def test_mistakes_are_named(loss, message):
    with pytest.raises(ShapeError, match=message):
        loss(engine.zeros(2, 3), engine.zeros(2, dtype=engine.int64))
