"""The code that NVIDIA's targets get, checked by the assembler. No GPU is needed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import engine
import engine.nn.functional as F
from engine.graph.flat import FlatGraph, storage_of
from engine.graph.grouped import by_rows, over_rows
from engine.graph.node import buffer_node
from engine.passes.options import Options
from engine.passes.pipeline import compile_plan
from engine.targets import registry
from engine.targets.nvidia.target import is_hopper, target_of
from tests.engine.baselines import TARGETS as NAMED

TARGETS = {
    **{name: NAMED[name] for name in ("sm_80", "sm_90")},
    "sm_86": target_of(86, 84, 99 * 1024),
}


@pytest.fixture(scope="module")
def ptxas():
    packaged = (Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path)
    found = next((path for path in packaged if path.exists()), None) or shutil.which("ptxas")
    return found or pytest.skip("ptxas is absent; install nvidia-cuda-nvcc-cu12")


def tensor(*shape, dtype=engine.bfloat16):
    """An input of the plan. The memory behind it is never read, so one element will do."""
    memory = engine.tensor([0.0], dtype=dtype).realize()._node.buffer
    return engine.Tensor._of(buffer_node(memory, shape, dtype, "cpu"))


def image(*shape):
    return tensor(*shape).movedim(-1, 1)


def compiled(result, target, *others):
    flat = FlatGraph.of([storage_of(x._node) for x in (result, *others)])
    backend = registry.backend("cuda" if target.simt else "cpu")
    with engine.no_grad():
        return compile_plan(flat, sorted(flat.scalars), Options(backend, target))


def assembled(ptxas, folder, ptx, card):
    """The assembler's report."""
    (source := folder / "kernel.ptx").write_text(ptx)
    command = [
        ptxas,
        "-v",
        "-arch",
        card,
        source,
        "-o",
        folder / "kernel.cubin",
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert not re.search("error|fatal|serialized|ignored", report), report
    return report


def assert_assembles_well(ptxas, folder, ptx, target):
    report = assembled(ptxas, folder, ptx, target.processor)
    assert " 0 bytes stack frame, 0 bytes spill stores" in report


def gradient(which, x, weight):
    operand = (x, weight)[which].requires_grad_()
    y = F.conv2d(x, weight, padding=1)
    (result,) = engine.autograd.grad(y, [operand], image(*y.movedim(1, -1).shape))
    return result.movedim(1, -1)


PRODUCTS = {
    "square": lambda: tensor(4096, 4096) @ tensor(4096, 4096),
    "prime": lambda: tensor(1031, 1021).T @ tensor(1031, 1033),
    "float16": lambda: (x := tensor(8, 512, 64, dtype=engine.float16)) @ x.mT,
    "epilogue": lambda: (
        F.gelu(F.linear(tensor(8192, 768), tensor(3072, 768), tensor(3072))) + tensor(8192, 3072)
    ),
    "stem": lambda: F.conv2d(tensor(500, 3, 32, 32), tensor(24, 3, 2, 2)).movedim(1, -1),
    "strided": lambda: F.conv2d(image(64, 56, 56, 64), image(128, 3, 3, 64), None, 2, 1),
    "input gradient": lambda: gradient(0, image(500, 31, 31, 24), image(64, 3, 3, 24)),
    "weight gradient": lambda: gradient(1, image(500, 7, 7, 256), image(256, 3, 3, 256)),
}


def template_of(name, target):
    plan = compiled(PRODUCTS[name](), target)
    (launch,) = (launch for launch in plan.launches if "mma" in launch.name)
    return plan, launch, plan.binaries[launch.binary].decode()


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_assemble_for_the_tensor_cores_without_spills(ptxas, tmp_path, name, target):
    _, launch, ptx = template_of(name, target)
    assert_assembles_well(ptxas, tmp_path, ptx, target)
    assert launch.shared_bytes <= target.shared_bytes
    assert "mma.sync" in ptx or (is_hopper(target) and "wgmma.mma_async" in ptx)


@pytest.mark.parametrize("name", ["square", "epilogue", "input gradient"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_epilogues_are_fused_and_store_16_bytes_at_a_time(name, target):
    plan, launch, ptx = template_of(name, NAMED[target])
    assert launch is plan.launches[-1]
    assert set(re.findall(r"st\.global\S*", ptx)) <= {"st.global.v4.b32", "st.global.v2.b64"}


def test_few_deep_tiles_are_split_and_not_shrunk():
    plan = compiled(tensor(8192, 768).T @ tensor(8192, 3072), target_of(80, 132, 227 << 10))
    assert plan.launches[0].name.startswith("mma_128x128") and len(plan.launches) == 2


@pytest.mark.parametrize("name", ["square", "strided", "weight gradient"])
def test_hopper_loads_wide_operands_with_the_copy_engine(name):
    plan, launch, ptx = template_of(name, NAMED["sm_90"])
    assert launch is plan.launches[0]
    assert "cp.async.bulk.tensor" in ptx
    assert ("im2col" in ptx) == (name != "square")


def test_arithmetic_on_bfloat16_takes_pairs_and_widens_nothing():
    x, y = tensor(1 << 20), tensor(1 << 20)
    (binary,) = compiled(x * y - x + y, TARGETS["sm_80"]).binaries
    assert b"fma.rn.bf16x2" in binary and b"f32" not in binary


def test_a_product_and_a_sum_round_separately():
    a, b, c = (tensor(1024, dtype=engine.float32) for _ in range(3))
    (ptx,) = compiled(a * b + c, NAMED["sm_90"]).binaries
    assert b"mul.rn.f32" in ptx and b"add.rn.f32" in ptx and b"fma" not in ptx


@pytest.mark.parametrize(
    ("name", "features", "masked"),
    [("sm_90", 64, False), ("sm_90", 128, True), ("sm_86", 128, False)],
)
def test_attention_is_three_kernels_on_tensor_cores(ptxas, tmp_path, name, features, masked):
    """The operands are read in place from one projection, as in GPT-2."""
    target, operands = TARGETS[name], tensor(2, 1024, 3, 4, features).requires_grad_()
    views = [x.transpose(1, 2) for x in operands.unbind(2)]
    mask = tensor(1024, 1024, dtype=engine.bool) if masked else None
    y = F.scaled_dot_product_attention(*views, mask, is_causal=True)
    gradients = engine.autograd.grad(y, views, tensor(2, 1024, 4, features).transpose(1, 2))
    first, *others = (x.transpose(1, 2) for x in (y, *gradients))
    plan = compiled(first, target, *others)
    launches = plan.launches[-3:] if masked else plan.launches  # after the search for its spans
    names = [launch.name.split()[0] for launch in launches]
    assert names == ["attention", "attention_to_query", "attention_to_key"]
    wanted = ["wgmma", "cp.async.bulk.tensor"] if name == "sm_90" else ["mma.sync", "cp.async.cg"]
    for launch in launches:
        ptx = plan.binaries[launch.binary].decode()
        assert_assembles_well(ptxas, tmp_path, ptx, target)
        assert launch.shared_bytes <= target.shared_bytes
        assert all(instruction in ptx for instruction in [*wanted, "ex2.approx", "st.global.v"])


def attention_plan(target, length, features, values, **options):
    views = [tensor(2, length, 4, n).transpose(1, 2).detach() for n in (features, features, values)]
    if options.pop("bias", False):
        views.append(tensor(4, length, length))
    if options.pop("mask", False):
        options["attn_mask"] = tensor(2, 1, length, length, dtype=engine.bool)
    if options.pop("documents", False):
        options["documents"] = tensor(2, length, dtype=engine.int64)
    y = F.scaled_dot_product_attention(*(x.requires_grad_() for x in views), **options)
    first, *others = (
        y,
        *engine.autograd.grad(y, views, tensor(2, length, 4, values).transpose(1, 2)),
    )
    return compiled(first, target, *others)


VARIANTS = {
    "window": {"is_causal": True, "window": 40},
    "documents": {"is_causal": True, "documents": True},
    "dropout": {"dropout_p": 0.1},
    "mask and dropout": {"dropout_p": 0.1, "mask": True},
    "bias": {"bias": True},
    "cap": {"is_causal": True, "softcap": 50.0, "window": 40},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "sizes",
    [(1024, 64, 64), (1024, 128, 128), (1024, 256, 256), (1024, 192, 128), (49, 32, 32)],
    ids=str,
)
@pytest.mark.parametrize("name", VARIANTS)
def test_the_variants_of_attention_assemble_without_spills(ptxas, tmp_path, name, sizes, target):
    plan = attention_plan(TARGETS[target], *sizes, **VARIANTS[name])
    launches = [launch for launch in plan.launches if launch.name.startswith("attention")]
    assert len(launches) == 3
    for launch in launches:
        assert_assembles_well(
            ptxas, tmp_path, plan.binaries[launch.binary].decode(), TARGETS[target]
        )


@pytest.mark.exhaustive
def test_attention_that_is_too_wide_to_fuse_stays_on_the_tensor_cores():
    plan = attention_plan(TARGETS["sm_90"], 1024, 512, 512, is_causal=True)
    assert sum("wgmma" in launch.name for launch in plan.launches) == 6
    assert max(plan.sizes) == 2 * (2 * 4 * 1024 * 1024)  # scores in 16 bits


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize(("rows", "groups"), [(16384, 8), (1024, 128), (8, 128)])
def test_grouped_products_assemble_without_spills(ptxas, tmp_path, rows, groups, target):
    x, weights, bounds = (
        tensor(1, rows, 2048),
        tensor(1, groups, 2048, 768),
        tensor(1, groups + 1, dtype=engine.int32),
    )
    y = by_rows(x._node, weights._node, bounds._node)
    plan = compiled(engine.Tensor._of(over_rows(x._node, y, bounds._node)), target)
    assert len(plan.launches) == 2 and all("mma" in launch.name for launch in plan.launches)
    for binary in plan.binaries:
        assert_assembles_well(ptxas, tmp_path, binary.decode(), target)


def decoding_step(rows, quantized):
    """The kernels of one block of an 8B Llama, on `rows` sequences."""
    x, cache = tensor(rows, 4096), engine.nn.PagedCache(64, 8, 128, engine.bfloat16)
    if quantized:
        matrix = engine.nn.QuantizedMatrix(quantized, (6144, 4096))
        matrix.words = tensor(*matrix.words.shape, dtype=engine.int32)
    projected = matrix(x) if quantized else F.linear(x, tensor(6144, 4096))
    heads = projected.view(rows, 48, 1, 128).split([32, 8, 8], 1)
    return cache.attend(*heads, *(tensor(rows, n, dtype=engine.int32) for n in (512, 1)))


DECODING = {
    "one row": (1, None),
    "four rows": (4, None),
    "int4": (1, engine.nn.BlockFormat(4, zero=8)),
    "table": (8, engine.nn.BlockFormat(4, 64, levels=tuple(range(16)))),
}


@pytest.mark.parametrize("name", DECODING)
def test_the_kernels_of_decoding_assemble(ptxas, tmp_path, name):
    plan = compiled(decoding_step(*DECODING[name]), TARGETS["sm_90"])
    kinds = {launch.name.split()[0] for launch in plan.launches}
    product = {"int4": "mma_streamed", "table": "mma_quantized"}.get(name, "gemv")
    assert {product, "paged_mma"} <= kinds
    for binary in plan.binaries:
        assert_assembles_well(ptxas, tmp_path, binary.decode(), TARGETS["sm_90"])


def quantized(outputs, inputs, form=DECODING["int4"][1]):
    matrix = engine.nn.QuantizedMatrix(form, (outputs, inputs))
    matrix.words = tensor(*matrix.words.shape, dtype=engine.int32)
    return matrix


@pytest.mark.parametrize("has_lead", [False, True])
def test_a_quantized_matrix_is_sent_for_before_its_launch_waits(has_lead):
    x = F.linear(tensor(1, 64), tensor(512, 64))
    plan = compiled(quantized(64, 512)(x.softmax(-1) if has_lead else x), TARGETS["sm_90"])
    assert len(plan.launches) == 2
    before, _ = plan.binaries[plan.launches[-1].binary].decode().split("griddepcontrol.wait")
    assert "cp.async.bulk" in before and not re.search(r"(ld|st)\.global", before)


@pytest.mark.parametrize("widths", [(4096, 1024, 1024), (8192, 16, 16)])
def test_quantized_products_of_one_input_all_fit_the_card_at_once(widths):
    x, results = tensor(1, 4096).softmax(-1), []
    for outputs in widths:
        matrix = quantized(outputs, 4096)
        results.append(matrix(x))
    launch = compiled(results[0], TARGETS["sm_90"], *results[1:]).launches[-1]
    assert launch.name.count("mma_streamed") == 3 and 128 < launch.blocks <= TARGETS["sm_90"].cores


def test_a_product_does_not_overwrite_the_row_that_its_other_blocks_still_normalize():
    matrix = quantized(4096, 4096)
    x = F.linear(tensor(1, 64), tensor(4096, 64))
    plan = compiled(F.linear(x + matrix(x.softmax(-1)), tensor(64, 4096)), TARGETS["sm_90"])
    first, second, *_ = plan.launches
    assert second.name.startswith("mma_streamed") and second.blocks > 1
    assert set(first.written) <= set(second.slots) - set(second.written)


BEFORE_A_PRODUCT = {
    "totals of two widths": lambda x: x * (x * x).mean() / (x > 0).sum(),
    "many loads": lambda x: x + sum(tensor(*x.shape, dtype=engine.float32) for _ in range(8)),
}


@pytest.mark.parametrize("name", BEFORE_A_PRODUCT)
def test_what_a_quantized_product_has_no_room_for_keeps_its_launch(name):
    matrix = quantized(8192, 5120, engine.nn.BlockFormat(6, 16, 32, span=256))
    plan = compiled(matrix(BEFORE_A_PRODUCT[name](tensor(1, 5120)).bfloat16()), TARGETS["sm_90"])
    assert [x.name.startswith("mma_streamed") for x in plan.launches] == [False, True]


def test_a_map_starts_all_its_loads_before_it_divides():
    a, b, c = (tensor(1 << 20, dtype=engine.float32) for _ in range(3))
    (binary,) = compiled((a / b).sqrt() + c, TARGETS["sm_90"]).binaries
    assert binary.decode().split("div.rn")[0].count("ld.global") == 3


def test_only_weights_are_loaded_before_a_brief_launch_waits_for_earlier_ones():
    def last_launch(rows):
        plan = compiled(F.linear(tensor(rows, 512).softmax(-1), tensor(64, 512)), TARGETS["sm_90"])
        return plan.launches[-1].is_early, plan.binaries[plan.launches[-1].binary].decode()

    (is_early, brief), (is_late_early, large) = last_launch(1), last_launch(64)
    before, after = brief.split("griddepcontrol.wait")
    assert is_early and not is_late_early and "griddepcontrol" not in large
    assert set(re.findall(r"(?:ld|st)\.global(?:\.nc)?", before)) == {"ld.global"}
    assert before.count("ld.global") == before.count("no_allocate")
    assert after.index("bra") < after.index("ld.global.nc")


@pytest.mark.parametrize("target", ["avx2", "avx512", "avx512_bf16", "neon"])
def test_the_kernels_of_decoding_compile_for_each_cpu(target):
    plan = compiled(
        decoding_step(*DECODING["table"]), NAMED[target], decoding_step(*DECODING["int4"])
    )
    assert [launch.name.split()[0] for launch in plan.launches].count("gemv") == 2
