"""Each pass leaves the graph before it as it was, and gives one that can be verified."""

import itertools
import threading
from dataclasses import replace

import pytest

import engine
import engine.nn.functional as F
from engine.base.opcodes import Op
from engine.graph.flat import FlatGraph, storage_of
from engine.graph.node import Node
from engine.passes import inspection, pieces, pipeline, plans, reading
from tests.engine.baselines import OPTIONS

PARTICULAR = {"sort_rows", "bound_products", "compact_tables", "merge_groups", "join_products"}
PARTICULAR |= {"make_leads"}


def training_step():
    """It has work for every pass but those of `PARTICULAR`."""
    table = engine.randn(1031, 64).bfloat16().realize().requires_grad_()
    tokens = engine.randint(1031, (2, 1, 512)).realize()
    x = F.embedding(tokens, table)
    x = F.layer_norm((x @ x.mT).softmax(-1) @ x, (64,))
    logits = F.linear(x, table).flatten(0, 2)
    loss = F.cross_entropy(logits, tokens.flatten()) + logits.float().square().mean()
    (gradient,) = engine.autograd.grad(loss, [table])
    return FlatGraph.of([storage_of(each._node) for each in (loss, gradient)])


@pytest.mark.parametrize("target", ["avx2", "sm_90", "opencl"])
def test_each_stage_is_sound_and_stays_as_it_was(target, monkeypatch):
    monkeypatch.setitem(pieces.LIMITS, True, pieces.Limits(1 << 20, 512, 512))
    stages = pipeline.stages(reading.read(training_step(), []), OPTIONS[target])
    seen = [(name, graph, inspection.describe(graph)) for name, graph in stages]
    for name, graph, text in seen:
        inspection.verify(graph)
        assert inspection.describe(graph) == text, name
    if target == "sm_90":
        idle = {name for (_, _, old), (name, _, new) in itertools.pairwise(seen) if old == new}
        assert idle == PARTICULAR


def test_faulty_graphs_are_caught():
    graphs = dict(pipeline.stages(reading.read(training_step(), []), OPTIONS["avx2"]))
    read, lowered, fused = graphs["read"], graphs["lower"], graphs["fuse"]
    x, other = read.inputs
    for faulty, message in [
        (replace(read, outputs=(x.derive(Op.ADD, None, x.shape, other),)), "has the sources"),
        (replace(read, outputs=(x.derive(Op.SLICE, (0, 0, 1), x.shape),)), "has the arg"),
        (replace(read, layouts=lowered.layouts), "has no layout"),
        (replace(read, outputs=(Node(Op.LEAF, (), None, (), x.dtype, ""),)), "earlier stage"),
        (replace(fused, nests=fused.nests[::-1]), "before it is computed"),
    ]:
        with pytest.raises(engine.CompileError, match=message):
            inspection.verify(faulty)


def test_a_label_is_no_part_of_a_plan():
    x, origins = engine.ones(37).realize(), []
    for name in ("first", "second"):
        known = len(plans._known)
        with engine.profile(timed=True) as profile, engine.label(name):
            (x.exp() + x).realize()
        origins += (record.origin for record in profile.records)
    assert origins == ["first", "second"] and len(plans._known) == known


def test_another_threads_write_stays_out_of_a_plan():
    x, other = engine.ones(41).realize(), engine.ones(43).realize()
    (writer := threading.Thread(target=lambda: other.mul_(2))).start()
    writer.join()
    with engine.profile() as profile:
        (x + x).realize()
    assert profile.kernels == 1 and other.tolist() == [2] * 43


def test_one_threads_compiling_holds_up_no_other(monkeypatch, cold):
    x = engine.ones(47).realize()
    (x * x).realize()
    compile_plan, done = pipeline.compile_plan, []

    def slowly(*arguments):
        (other := threading.Thread(target=lambda: done.append((x * x).tolist()))).start()
        other.join(30)
        assert done
        return compile_plan(*arguments)

    monkeypatch.setattr(pipeline, "compile_plan", slowly)
    assert (x - x * 3).tolist() == [-2] * 47 and done == [[1] * 47]
