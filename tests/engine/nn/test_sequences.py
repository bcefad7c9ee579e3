"""Recurrent, attention and transformer layers against PyTorch's: results and all gradients."""

import numpy as np
import pytest
import torch

import engine
from engine import nn
from tests.engine.nn.agreement import TOLERANCES, assert_close, pair, seeded


def flat(results):
    if isinstance(results, tuple | list):
        return [tensor for part in results for tensor in flat(part)]
    return [] if results is None else [results]


def compare(make, run, shapes, device, order=1, autocast=False):
    """`make(nn)` builds a layer. `run(library, layer, *inputs)` may return nested tensors."""
    ours, theirs = make(nn).to(device), make(torch.nn)
    for name, parameter in theirs.named_parameters():
        parameter.data = torch.tensor(0.5 * seeded(name).standard_normal(parameter.shape)).float()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({k: engine.tensor(v.numpy()) for k, v in theirs.state_dict().items()})

    def results(side, library, layer):
        def random(key, shape):
            return pair(seeded(key).standard_normal(tuple(shape)), device)[side]

        inputs = [random(n, shape).requires_grad_() for n, shape in enumerate(shapes)]
        with engine.autocast(device, engine.bfloat16, autocast):
            found = roots = flat(run(library, layer, *inputs))
        for level in range(order):
            total = sum((x * random(-n, x.shape)).sum() for n, x in enumerate(roots, 1))
            leaves = [*inputs, *layer.parameters()]
            roots = library.autograd.grad(total, leaves, create_graph=level + 1 < order)
            found = [*found, *roots]
        return found

    mine, expected = results(0, engine, ours), results(1, torch, theirs.double())
    engine.realize(*mine)
    tolerance = 8 * TOLERANCES["bfloat16"] if autocast else 4 * TOLERANCES["float32"]
    for position, (actual, wanted) in enumerate(zip(mine, expected, strict=True)):
        assert_close(actual, wanted, tolerance, f"result {position} of the outputs and gradients")
    return mine


def with_state(library, layer, x, *state):
    return layer(x, state if len(state) > 1 else state[0] if state else None)


# name, arguments, keywords, the shapes of the input and the state
RECURRENT = {
    "rnn": ("RNN", (3, 4, 1, "relu", False), {}, [(3, 2, 3)]),
    "gru": ("GRU", (3, 4, 2), {"batch_first": True}, [(2, 3, 3), (2, 2, 4)]),
    "lstm": ("LSTM", (3, 4), {"bidirectional": True}, [(3, 2, 3), (2, 2, 4), (2, 2, 4)]),
    "projected, no batch": ("LSTM", (3, 4), {"proj_size": 2}, [(3, 3), (1, 2), (1, 4)]),
    "all dropped, one step": ("RNN", (4, 4, 2), {"dropout": 1.0}, [(1, 2, 4)]),
    "rnn cell": ("RNNCell", (3, 4), {}, [(3,), (4,)]),
    "gru cell": ("GRUCell", (3, 4, False), {}, [(2, 3)]),
    "lstm cell": ("LSTMCell", (3, 4), {}, [(2, 3), (2, 4), (2, 4)]),
}


@pytest.mark.parametrize("case", RECURRENT)
def test_recurrent_layers(device, case):
    name, args, kwargs, shapes = RECURRENT[case]
    compare(lambda nn: getattr(nn, name)(*args, **kwargs), with_state, shapes, device)


def test_a_recurrent_layer_has_second_derivatives(device):
    compare(lambda nn: nn.RNN(2, 2), with_state, [(2, 2, 2), (1, 2, 2)], device, order=2)


def test_an_lstm_under_autocast(device):
    found = compare(lambda nn: nn.LSTM(3, 4), with_state, [(3, 2, 3)], device, autocast=True)
    assert [x.dtype for x in found[:4]] == [engine.bfloat16] * 3 + [engine.float32]


def test_packed_sequences(device):
    def run(library, layer, x):
        rnn = library.nn.utils.rnn
        packed = rnn.pack_sequence([x[:1, 0], x[:, 1], x[:2, 2]], enforce_sorted=False)
        output, state = layer(packed)
        padded, lengths = rnn.pad_packed_sequence(output, True, -1.0, total_length=4)
        assert lengths.tolist() == [1, 3, 2] and packed.batch_sizes.tolist() == [3, 2, 1]
        return output.data, padded, state

    compare(lambda nn: nn.RNN(2, 2, bidirectional=True), run, [(3, 3, 2)], device)


def test_a_further_step_adds_few_launches_and_no_kernel_to_compile(device, cold):
    layer = nn.LSTM(8, 16).to(device)

    @engine.jit
    def gradients(x):
        return engine.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters()))

    def counts(steps):
        x = engine.zeros(steps, 4, 8, device=device)
        engine.realize(x, *layer.parameters())
        with engine.profile() as profile:
            gradients(x)
        return profile

    short, long = counts(6), counts(12)
    assert long.compiled <= short.compiled < 30
    # Each step adds a product, a map and a store, each way. A GPU may also split two longer sums.
    assert long.kernels - short.kernels <= 6 * 6 + 2


HIDDEN = np.array([[False, False, False, True], [False, True, False, False]])
ABOVE = np.triu(np.ones((3, 4), bool), 1)
# keywords of the layer and of the call, and the shapes of the inputs
ATTENTION = {
    "weights": ({}, {"attn_mask": ABOVE, "key_padding_mask": HIDDEN}, [(3, 2, 4), (4, 2, 4)]),
    "added keys": (
        {"add_bias_kv": True, "add_zero_attn": True, "kdim": 3, "vdim": 3, "batch_first": True},
        {"attn_mask": seeded().standard_normal((4, 3, 4)), "average_attn_weights": False},
        [(2, 3, 4), (2, 4, 3)],
    ),
    "no batch": ({"bias": False}, {"key_padding_mask": HIDDEN[0]}, [(4, 4)]),
}


def placed(keywords, library, device):
    side = 0 if library is engine else 1
    return {k: pair(v, device)[side] if np.ndim(v) else v for k, v in keywords.items()}


@pytest.mark.parametrize("case", ATTENTION)
def test_multihead_attention(device, case):
    settings, keywords, shapes = ATTENTION[case]

    def run(library, layer, *inputs):
        return layer(inputs[0], inputs[-1], inputs[-1], **placed(keywords, library, device))

    compare(lambda nn: nn.MultiheadAttention(4, 2, **settings), run, shapes, device)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer(device, norm_first):
    def make(nn):
        return nn.Transformer(8, 2, 2, 1, 8, 0.0, "gelu", batch_first=True, norm_first=norm_first)

    def run(library, model, source, target):
        masks = {"src_key_padding_mask": HIDDEN, "memory_key_padding_mask": HIDDEN}
        causal = model.generate_square_subsequent_mask(4, target.device, target.dtype)
        masks = placed(masks, library, device) | {"tgt_mask": causal, "tgt_is_causal": norm_first}
        return model(source, target, **masks)

    compare(make, run, [(2, 4, 8), (2, 4, 8)], device)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: nn.LSTM(5, 4)(x), "last of size 5"),
        (lambda x: nn.LSTM(4, 4)(x, x), r"\[1, 2, 4\] and \[1, 2, 4\]"),
        (lambda x: nn.GRU(4, 4)(x[:0]), "one step or more"),
        (lambda x: nn.GRU(4, 4, proj_size=2), "only an LSTM"),
        (lambda x: nn.MultiheadAttention(4, 3), "multiple of num_heads"),
        (lambda x: nn.MultiheadAttention(4, 2)(x, x[:, :1], x[:, :1]), "batch_first=False"),
        (lambda x: nn.MultiheadAttention(4, 2)(x, x, x, is_causal=True), "give the mask"),
        (lambda x: nn.MultiheadAttention(4, 2)(x, x, x, x[0]), r"should have \[2, 3\]"),
        (lambda x: nn.utils.rnn.pack_padded_sequence(x, [1, 3]), "enforce_sorted=False"),
        (lambda x: nn.utils.rnn.pack_padded_sequence(x, [4, 1]), "from 1 to 3"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(engine.zeros(3, 2, 4))
