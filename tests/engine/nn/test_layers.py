"""Every layer against PyTorch's of the same name: signature, state, start and result."""

import inspect
import re

import numpy as np
import pytest
import torch

import engine
from engine import nn
from tests.engine.nn.agreement import assert_close, pair, seeded, values
from tests.engine.nn.test_further_layers import LAYERS as FURTHER_LAYERS

VECTORS, SERIES, IMAGES, VOLUMES = (4, 6), (2, 6, 7), (2, 6, 7, 5), (2, 6, 4, 5, 4)
LABELS = np.array([1, 0, 5, 2])
CHANCES = seeded().uniform(0.1, 0.9, VECTORS)
RANKS = {"1d": SERIES, "2d": IMAGES, "3d": VOLUMES}
PLAIN = "ReLU ReLU6 SELU SiLU Mish Hardsigmoid Hardswish Sigmoid Tanh LogSigmoid Softsign GLU"

# name, arguments, keywords, inputs
LAYERS = [
    *((name, (), {}, [VECTORS]) for name in PLAIN.split()),
    *((name, (0.5,), {}, [VECTORS]) for name in ("ELU", "CELU", "LeakyReLU", "Softplus")),
    *((name, (0,), {}, [VECTORS]) for name in ("Softmax", "Softmin", "LogSoftmax")),
    *((name, (-0.5, 0.7), {}, [VECTORS]) for name in ("Hardtanh", "Threshold")),
    ("GELU", ("tanh",), {}, [VECTORS]),
    ("PReLU", (6, 0.1), {}, [SERIES]),
    ("Identity", (3,), {"any": 4}, [VECTORS]),
    ("Flatten", (), {}, [IMAGES]),
    ("Unflatten", (1, (2, 3)), {}, [SERIES]),
    ("Upsample", (), {"scale_factor": 2, "mode": "linear", "align_corners": True}, [SERIES]),
    ("PixelShuffle", (2,), {}, [(2, 8, 3, 2)]),
    ("PixelUnshuffle", (2,), {}, [(3, 4, 6)]),
    *((f"{mode}Pad1d", ((1, 2),), {}, [SERIES]) for mode in ("Zero", "Reflection", "Replication")),
    *((f"{mode}Pad2d", (1,), {}, [SERIES]) for mode in ("Zero", "Reflection", "Replication")),
    *((f"ConstantPad{rank}", (1, 0.5), {}, [SERIES]) for rank in ("1d", "2d")),
    ("CosineSimilarity", (), {}, [VECTORS, CHANCES[:1]]),
    ("PairwiseDistance", (), {"keepdim": True}, [VECTORS, CHANCES]),
    ("Linear", (6, 3), {}, [VECTORS]),
    ("Bilinear", (6, 6, 3), {}, [VECTORS, VECTORS]),
    ("Linear", (6, 3, False), {}, [VECTORS]),
    ("Embedding", (6, 3, -1), {}, [LABELS]),
    ("Conv1d", (6, 4, 4), {"padding": "same", "padding_mode": "circular"}, [SERIES]),
    ("Conv2d", (6, 4, (3, 2), 2, (2, 1), 1, 2, False, "reflect"), {}, [IMAGES]),
    ("Conv3d", (6, 2, 2), {"dilation": 2}, [VOLUMES]),
    ("ConvTranspose1d", (6, 4, 3, 2, 1, 1, 2, True, 2), {}, [SERIES]),
    ("ConvTranspose2d", (6, 2, 2, (2, 1)), {}, [IMAGES]),
    ("ConvTranspose3d", (6, 2, 2), {"bias": False}, [VOLUMES]),
    *((f"MaxPool{rank}", (3, 2, 1, 1, False, True), {}, [x]) for rank, x in RANKS.items()),
    *((f"AvgPool{rank}", (3, 2, 1, True, False), {}, [x]) for rank, x in RANKS.items()),
    *((f"AdaptiveMaxPool{rank}", (2,), {}, [x]) for rank, x in RANKS.items()),
    *((f"AdaptiveAvgPool{rank}", (1,), {}, [x]) for rank, x in RANKS.items()),
    *((f"Dropout{rank}", (1.0,), {}, [x]) for rank, x in {"": VECTORS, **RANKS}.items()),
    ("BatchNorm1d", (6,), {"momentum": None}, [VECTORS]),
    ("BatchNorm2d", (6, 1e-3, 0.4), {}, [IMAGES]),
    ("BatchNorm3d", (6,), {"affine": False, "track_running_stats": False}, [VOLUMES]),
    ("InstanceNorm1d", (6,), {"affine": True, "track_running_stats": True}, [SERIES]),
    ("InstanceNorm2d", (2,), {}, [SERIES]),
    ("InstanceNorm3d", (6,), {}, [VOLUMES]),
    ("LayerNorm", ((6, 7), 0.1), {}, [SERIES]),
    ("LayerNorm", (6,), {"bias": False}, [VECTORS]),
    ("RMSNorm", (6,), {}, [VECTORS]),
    ("GroupNorm", (3, 6), {}, [SERIES]),
    ("CrossEntropyLoss", (), {"label_smoothing": 0.1, "ignore_index": 5}, [VECTORS, LABELS]),
    ("NLLLoss", (), {"reduction": "sum", "ignore_index": 0}, [VECTORS, LABELS]),
    ("MSELoss", (), {}, [VECTORS, CHANCES]),
    ("L1Loss", (), {"reduction": "none"}, [VECTORS, CHANCES]),
    ("SmoothL1Loss", (), {"beta": 0.5}, [VECTORS, CHANCES]),
    ("HuberLoss", ("sum", 0.5), {}, [VECTORS, CHANCES]),
    ("KLDivLoss", (), {"reduction": "batchmean"}, [VECTORS, CHANCES]),
    ("BCELoss", (), {}, [CHANCES, 1 - CHANCES]),
    ("BCEWithLogitsLoss", (), {}, [VECTORS, CHANCES]),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "inputs"), LAYERS, ids=[r[0] for r in LAYERS])
def test_a_layer_trains_twice_and_evaluates_as_in_pytorch(device, name, args, kwargs, inputs):
    ours = getattr(nn, name)(*args, **kwargs).to(device)
    theirs = getattr(torch.nn, name)(*args, **kwargs)
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(seeded().standard_normal(parameter.shape)).float()
    ours.load_state_dict({k: engine.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    theirs.double()
    for step, training in enumerate([True, True, False]):
        arrays = [seeded(step).standard_normal(x) if isinstance(x, tuple) else x for x in inputs]
        mine, expected = zip(*(pair(array, device) for array in arrays), strict=True)
        assert_close(ours.train(training)(*mine), theirs.train(training)(*expected))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value, what=key)


OUR_OWN = {"BlockFormat", "Cut", "PagedCache", "QuantizedMatrix"}  # PyTorch has none of these


def test_the_table_has_every_layer():
    others = {"Module", "ModuleDict", "ModuleList", "Parameter", "ParameterList", "Sequential"}
    elsewhere = "RNN|LSTM|GRU|Multihead|Transformer|ParameterDict|Buffer|CTC|DataPar|EmbeddingBag"
    others |= {name for name in nn.__all__ if re.match(f"{elsewhere}|Lazy", name)}
    assert {name for name in nn.__all__ if name[0].isupper()} == OUR_OWN | others | {
        r[0] for r in (*LAYERS, *FURTHER_LAYERS)
    }


def signatures():
    modules = [(nn, torch.nn), (nn.functional, torch.nn.functional), (nn.init, torch.nn.init)]
    for ours, theirs in [
        *modules,
        (nn.utils, torch.nn.utils),
        (engine.utils.data, torch.utils.data),
    ]:
        for name in sorted(set(ours.__all__) - OUR_OWN):
            mine, expected = getattr(ours, name), getattr(theirs, name)
            if inspect.isclass(expected):
                mine, expected = mine.__init__, expected.__init__
            if inspect.isfunction(expected):
                yield name, *(inspect.signature(f).parameters for f in (mine, expected))


def default_of(parameter):
    """Each library has its own functions and its own generator."""
    value = parameter.default
    is_generator = value is engine.default_generator or value is torch.default_generator
    return "the default generator" if is_generator else getattr(value, "__name__", value)


def test_arguments_have_pytorchs_order_and_defaults():
    for name, ours, theirs in signatures():
        if any(p.kind is p.VAR_POSITIONAL for p in theirs.values()):
            continue
        positional = [key for key, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert all(a == b for a, b in zip(positional, theirs, strict=False)), name
        for key in ours.keys() & theirs.keys():
            assert default_of(ours[key]) == default_of(theirs[key]), (name, key)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (50, 800)),
        ("Conv2d", (12, 800, 3, 1, 0, 1, 2)),
        ("ConvTranspose1d", (10, 800, 3)),
        ("Embedding", (100, 80, 3)),
        ("BatchNorm2d", (5,)),
        ("LayerNorm", (5,)),
        ("PReLU", (5,)),
    ],
)
def test_parameters_start_as_in_pytorch(device, name, args):
    engine.manual_seed(0)
    torch.manual_seed(0)
    with engine.profile() as profile:
        ours = getattr(nn, name)(*args, device=device).state_dict()
    assert profile.kernels == 0
    for key, expected in getattr(torch.nn, name)(*args).state_dict().items():
        mine, expected = values(ours[key]), values(expected)
        assert mine.shape == expected.shape and ((mine == 0) == (expected == 0)).all()
        quantiles = [np.quantile(x, [0.05, 0.5, 0.95]) for x in (mine, expected)]
        np.testing.assert_allclose(*quantiles, atol=0.2 * expected.std())


def test_a_transposed_convolution_takes_an_output_size():
    layer, x = nn.ConvTranspose2d(1, 1, 3, stride=2, padding=1), engine.zeros(1, 1, 6, 6)
    assert layer(x, output_size=(1, 1, 12, 11)).shape == (1, 1, 12, 11)
    with pytest.raises(ValueError, match=r"gives \[11, 11\]"):
        layer(x, output_size=(13, 11))


def test_pretrained_embeddings_are_frozen(device):
    layer = nn.Embedding.from_pretrained(engine.eye(3, device=device))
    assert not layer.weight.requires_grad
    assert layer(engine.tensor([2], device=device)).tolist() == [[0, 0, 1]]


def test_a_failed_batch_is_not_counted():
    norm = nn.BatchNorm2d(3)
    for shape, message in [((2, 3), "4 dimensions"), ((1, 3, 1, 1), "more than one value")]:
        with pytest.raises(ValueError, match=message):
            norm(engine.zeros(shape))
    assert norm.num_batches_tracked.item() == 0
