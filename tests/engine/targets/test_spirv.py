"""Our SPIR-V before Khronos's tools: the assembler, the validator and the translator to Metal."""

import functools
import shutil
import subprocess
from dataclasses import replace

import pytest

import engine
import engine.nn.functional as F
from engine.graph.flat import FlatGraph, storage_of
from engine.passes.options import Options
from engine.passes.plans import plan_for
from engine.targets.vulkan import BACKEND
from engine.targets.vulkan.spirv.assembler import assemble
from tests.engine.emulation.cooperative import target_with

TOOLS = "spirv-as", "spirv-dis", "spirv-val", "spirv-cross"
pytestmark = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="run scripts/test-vulkan")


def training_step(dtype):
    """With a convolution, an embedding, attention, norms, a sort, random numbers and a loss."""
    shapes = (16, 8, 3, 3), (100, 64), (64, 64)
    filters, table, weight = (engine.randn(x).to(dtype).realize().requires_grad_() for x in shapes)
    tokens, images = engine.randint(100, (2, 2, 96)).realize(), engine.randn(4, 8, 12, 12).realize()
    x = F.embedding(tokens, table) @ weight
    x = F.dropout(F.gelu(F.scaled_dot_product_attention(x, x, x, is_causal=True)))
    logits = F.linear(F.layer_norm(x, (64,)), table).flatten(0, 2)
    pooled = F.max_pool2d(F.conv2d(images.to(dtype), filters), 2)
    loss = F.cross_entropy(logits, tokens.flatten()) + pooled.sort().values.cumsum(1).sin().mean()
    results = loss, logits[:1] @ table, *engine.autograd.grad(loss, [filters, table, weight])
    return FlatGraph.of([storage_of(each._node) for each in results])


@functools.cache
def sources(make, dtype):
    def keep(kernel, target):
        found.append(BACKEND.print(kernel, target))
        return found[-1]

    target, found = BACKEND.baselines.get(make) or target_with(make), []
    backend = replace(BACKEND, name=f"kept {id(found)}", print=keep)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.runtime.cache.read", lambda *_: None)
        plan_for(training_step(dtype), Options(backend, target))
    assert len(found) > 20
    return found


def tool(*command, given):
    done = subprocess.run(command, input=given, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return done.stdout


@pytest.mark.parametrize(
    ("make", "dtype"),
    [("moltenvk", engine.float16), ("nvidia", engine.bfloat16), ("rdna3", engine.float16)],
    ids=str,
)
def test_kernels_are_valid_and_assemble_as_khronos_has_it(make, dtype):
    for source in sources(make, dtype):
        tool("spirv-val", "--target-env", "vulkan1.2", "-", given=(ours := assemble(source)))
        theirs = tool("spirv-as", "--target-env", "spv1.5", "-o", "-", "-", given=source.encode())
        assert ours[20:] == theirs[20:]  # after the header, which names its maker
    assert any("MulAdd" in source for source in sources(make, dtype)) == (make != "moltenvk")


@pytest.mark.parametrize("dtype", [engine.float16, engine.bfloat16, engine.float32], ids=str)
def test_kernels_turn_into_metal(dtype):
    for source in sources("moltenvk", dtype):
        metal = tool("spirv-cross", "--msl", "--msl-version", "30000", "-", given=assemble(source))
        assert b"kernel void kernel_main" in metal and b"double" not in metal
