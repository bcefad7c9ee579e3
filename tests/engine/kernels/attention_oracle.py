"""Every variant of attention, written out in PyTorch, and the comparison with ours."""

import math

import torch

import engine
import engine.nn.functional as F
from tests.engine.oracle import sample, to_engine, to_torch

TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.bfloat16: 1.5e-2,
    torch.float16: 2e-3,
}


def written_out(
    query,
    key,
    value,
    attn_mask=None,
    is_causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    documents=None,
    factors=1,
):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    seen = ((distance >= 0) | (not is_causal)) & (distance.abs() < (window or math.inf))
    if documents is not None:
        runs = (documents != documents.roll(1, -1)).cumsum(-1)
        seen = seen & (runs[:, None, :, None] == runs[:, None, None, :])
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    # One more score takes the weight of a row that sees nothing.
    extra = (
        torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype) if sinks is None else sinks
    )
    extra = extra.view(-1, 1, 1).expand(*scores.shape[:3], 1)
    weights = torch.cat([scores.masked_fill(~seen, -math.inf), extra], -1).softmax(-1)
    return (weights[..., :-1] * factors) @ value


def dropout_factors(seed, p, batch, heads, queries, keys):
    """What the first draw after the seed multiplies each weight by, read through an identity."""
    engine.manual_seed(seed)
    query, key = (engine.zeros(batch, heads, n, 1) for n in (queries, keys))
    weights = F.scaled_dot_product_attention(query, key, engine.eye(keys), dropout_p=p)
    return (to_torch(weights) > 0).double() / (1 - p)


def check(device, rng, dtype, sizes, order=1, **options):
    """Values and gradients, on views of [batch, position, head, feature] as in a model.

    `sizes` is batch, heads, shared heads, queries, keys, features and value features. `bias` and
    `mask` are shapes, and `sinks` and `documents` are flags. It returns the kernels' names.
    """
    batch, heads, shared, queries, keys, features, outs = sizes
    shapes = {
        "query": (batch, queries, heads, features),
        "key": (batch, keys, shared, features),
        "value": (batch, keys, shared, outs),
        "attn_mask": options.pop("bias", None),
        "sinks": (heads,) if options.pop("sinks", False) else None,
    }
    trained = {name: sample(rng, shape, dtype, -2, 2) for name, shape in shapes.items() if shape}
    if shape := options.pop("mask", None):
        options["attn_mask"] = sample(rng, shape, torch.bool)
    if options.pop("documents", False):  # a number comes back, for another document
        options["documents"] = torch.from_numpy(rng.random((batch, keys)) < 4 / keys).cumsum(1) % 2
    seed = sample(rng, (batch, heads, queries, outs), dtype, -1, 1)

    def results(library, function, convert, **more):
        leaves = {name: convert(x).requires_grad_() for name, x in trained.items()}
        views = {name: leaves[name].transpose(1, 2) for name in ("query", "key", "value")}
        y, inputs = function(**leaves | views, **more), list(leaves.values())
        found = library.autograd.grad(y, inputs, convert(seed), create_graph=order > 1)
        if order > 1:
            found = library.autograd.grad(sum((x * x).sum() for x in found), inputs)
        return [y.detach(), *found]

    exact = dict(options)
    if p := exact.pop("dropout_p", 0):
        exact["factors"] = dropout_factors(7, p, batch, heads, queries, keys)
    expected = results(torch, written_out, lambda x: x.double().clone(), **exact)
    given = {name: to_engine(x, device) for name, x in options.items()}
    engine.manual_seed(7)
    with engine.profile(timed=True) as profile:
        function, moved = F.scaled_dot_product_attention, lambda x: to_engine(x, device)
        engine.realize(*(actual := results(engine, function, moved, enable_gqa=True, **given)))
    for name, got, wanted in zip(("output", *trained), actual, expected, strict=True):
        assert got.dtype is to_engine(dtype)
        assert (to_torch(got) - wanted).norm() <= TOLERANCES[dtype] * wanted.norm(), name
    return [record.name.split()[0] for record in profile.records]
