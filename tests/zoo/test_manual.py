"""The README and docs/ agree with the code: their links, commands, recipes and Python examples."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import typer
import write_settings
from PIL import Image

import engine
import zoo
from engine import nn
from engine.graph.flat import FlatGraph
from engine.passes.pipeline import compile_plan
from tests.engine.baselines import OPTIONS
from tests.engine.oracle import sample
from tests.zoo import samples
from tests.zoo.conftest import invoke
from tests.zoo.families import samples as families
from tests.zoo.serve import servers
from zoo.cli import app
from zoo.config.overrides import Overrides, first_reading, resolve
from zoo.config.recipes import find_recipe
from zoo.decoding.sizing import Wishes
from zoo.loading import load_language
from zoo.models import FAMILIES, Bert, BertConfig, CifarNet
from zoo.serve.server import Server, Settings

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
MANUAL = [page for page in PAGES if page.startswith("docs/")]
EXAMPLES = (
    "zoo/models/perceptron.py",
    "engine/frontend/ops/softsign.py",
    "zoo/models/decoders/seed_oss.py",
)
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for kind, text in _FENCE.findall(PAGES[page]) if kind == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _FENCE.sub("", PAGES[page]))
    return [((ROOT / page).parent / path if path else ROOT / page, part) for path, part in found]


def commands(page):
    """The arguments of each `zoo` command, also after a launcher or a variable."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if found := re.search(r"(?:^|\s|scripts/)zoo (.*?)(?: [&>|].*)?$", line.partition(" #")[0]):
            yield shlex.split(found[1])


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    for path, part in links(page):
        assert path.exists(), path
        if part:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert part in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
    paths = re.findall(r"`((?:engine|zoo|tests|scripts)/[\w/.-]+)", PAGES[page])
    missing = {path for path in paths if not (ROOT / path).exists()}
    assert missing <= {"zoo/engine", *EXAMPLES}  # the first is a cache folder


def test_the_readme_lists_every_page():
    assert {ROOT / page for page in MANUAL} <= {path for path, _ in links("README.md")}


def test_the_manual_is_short():
    assert len(MANUAL) <= 16
    assert sum(len(PAGES[page].split()) for page in MANUAL) <= 25_000


def test_the_code_names_only_pages_that_exist():
    folders = ("engine", "zoo", "zoo_torch", "scripts", "configs")
    files = (x for f in folders for x in (ROOT / f).rglob("*") if x.suffix in (".py", ".toml"))
    named = {x for file in files for x in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named and named <= set(MANUAL)


def test_the_settings_are_those_of_the_code():
    assert PAGES["docs/settings.md"] == write_settings.page(), "run scripts/write_settings.py"


def test_the_settings_that_pages_name_exist():
    key = r"(?<![\w./-])(?:train|eval|data|finetune|loss|task)\.[a-z_]+(?![\w(])"
    named = {x for page in MANUAL for x in re.findall(rf"`(?:--set )?({key})", PAGES[page])}
    assert named and named <= set(re.findall(key, PAGES["docs/settings.md"]))


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_commands_have_real_flags_recipes_and_settings(page):
    for name, *arguments in commands(page):
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        if name == "train" and given["recipe"] and "." not in given["recipe"]:
            read = first_reading if given["recipe"] == "classify" else resolve  # It asks the hub.
            read(find_recipe(given["recipe"]), Overrides(given["assignments"] or ()))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    servers.save(folder := tmp_path_factory.mktemp("manual") / "smollm2")
    return folder


@pytest.fixture
def run_examples(monkeypatch, tmp_path):
    """Runs a page's Python in order, as one module, which starts with the names that are given."""

    def run(page, change=lambda source: source, **names):
        monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
        vars(module).update(engine=engine, nn=nn, zoo=zoo, **names)
        for number, source in enumerate(map(change, blocks(page, "python"))):
            (file := tmp_path / f"example_{number}.py").write_text(source, encoding="utf-8")
            exec(compile(source, file, "exec"), vars(module))
        return module

    return run


def _engine_inputs(_):
    x = engine.ones(4, 4).realize()
    scheduler = zoo.optim.lr_scheduler.StepLR(zoo.optim.SGD([nn.Parameter(x)], lr=0.1), 1)
    heads = engine.ones(1, 8, 1, 128, dtype=engine.bfloat16)
    return {
        **{"step": engine.jit(lambda x, y: x @ y), "batches": [(x, x)], "scheduler": scheduler},
        **dict.fromkeys(("queries", "keys", "values"), heads),
        **dict.fromkeys(("table", "positions"), engine.tensor([[0]])),
        "settings": {"rate": 0.1, "nesterov": True},
        "codes": engine.ones(8, 32, dtype=engine.uint8),
        "scales": engine.ones(8, 1, dtype=engine.float16),
        "inputs": engine.ones(1, 32),
        "bias": engine.ones(8),
        "weight": engine.ones(4),
    }


def _language_model(request):
    shutil.copytree(request.getfixturevalue("tiny"), "smollm2")  # A folder wins over an alias.
    return {}


def _loading(model, **names):
    """For an example that needs a published or a trained model."""

    def prepare(request):
        request.getfixturevalue("monkeypatch").setattr(zoo, "load", lambda *_, **__: model())
        return {name: make() for name, make in names.items()}

    return prepare


def _tokens():
    return engine.zeros(1, 8, dtype=engine.int64)


# What each page's examples take for granted.
GIVEN = {
    "docs/devices.md": _language_model,
    "docs/engine.md": _engine_inputs,
    "docs/generating.md": _language_model,
    "docs/models.md": _loading(
        lambda: Bert(BertConfig.preset("tiny")),
        tokens=_tokens,
        segments=_tokens,
        mask=lambda: _tokens() == 0,
    ),
    "docs/training.md": _loading(CifarNet, images=lambda: engine.zeros(1, 3, 32, 32)),
}
CHECKED_BELOW = ("README.md", "docs/architecture.md", "docs/development.md", "docs/serving.md")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page == "docs/devices.md"))
        for page in pages_with("python")
        if page not in CHECKED_BELOW
    ],
)
def test_python_examples_run(page, run_examples, request):
    run_examples(page, **GIVEN.get(page, lambda _: {})(request))


def test_the_readmes_example_learns(run_examples, capsys):
    run_examples("README.md")
    first, *_, last = map(float, capsys.readouterr().out.split())
    assert last < first / 2


def test_the_custom_kernel_is_right(run_examples, rng):
    x, weight = sample(rng, (3, 8)), sample(rng, (8,))
    given = {"x": engine.tensor(x.numpy()), "weight": engine.tensor(weight.numpy())}
    page = run_examples("docs/engine.md", lambda code: code * ("@engine.kernel" in code), **given)
    found = page.y.numpy()
    np.testing.assert_allclose(page.matmul(given["x"], given["x"].T).numpy(), x @ x.T, rtol=1e-5)
    np.testing.assert_allclose(found, torch.rms_norm(x, (8,), weight, 1e-6), rtol=1e-5)


def test_the_architectures_dumps_are_true(run_examples, monkeypatch, capsys):
    y = run_examples("docs/architecture.md").y
    monkeypatch.setenv("ENGINE_DEBUG", "3")
    (ptx,) = compile_plan(FlatGraph.of([y._node]), [], OPTIONS["sm_80"]).binaries

    def lines(text):
        return [" ".join(re.sub(r"(\bv|%rd?)\d+", r"\1", x).split()) for x in text.splitlines()]

    printed, position = "\n".join(lines(capsys.readouterr().err + ptx.decode())), 0
    stretches = "...\n".join(blocks("docs/architecture.md", "text")).split("...\n")
    assert len(stretches) > 10
    for stretch in filter(None, stretches):
        position = printed.index("\n".join(lines(stretch)) + "\n", position)


@pytest.mark.exhaustive
def test_an_operation_is_added_as_the_page_says(tmp_path):
    root = shutil.copytree(ROOT / "engine", tmp_path / "copy" / "engine").parent
    (root / EXAMPLES[1]).write_text(blocks("docs/development.md", "python")[2], encoding="utf-8")
    imported = "from engine.frontend.ops.softsign import softsign\n"
    for name, mark, addition in [
        ("__init__.py", "__all__ = [", imported + '__all__ = ["softsign",'),
        ("frontend/tensor.py", "class Tensor(", imported + "class Tensor("),
        ("frontend/tensor.py", "    # In place", "    softsign = softsign"),
    ]:
        file = root / "engine" / name
        file.write_text(file.read_text("utf-8").replace(mark, addition, 1), "utf-8")
    program = (
        "from engine import *; x = tensor([-3.0, 0.0, 1.0], requires_grad=True); "
        "softsign(x).sum().backward(); print([x.softsign().tolist(), x.grad.tolist()])"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=root))
    assert found == [[-0.75, 0, 0.5], [1 / 16, 1, 1 / 4]]


@pytest.mark.exhaustive
def test_the_added_model_works(run_examples, digits):
    run_examples("docs/development.md")
    Path("mine.toml").write_text(*blocks("docs/development.md", "toml"))
    listed = "import example_0, zoo.models as m; m.MODELS['Perceptron'] = example_0.Perceptron"
    command = [sys.executable, "-c", f"{listed}; import zoo.__main__", "train", "mine.toml"]
    outline = json.loads(
        subprocess.check_output([*command, "--data", digits, "--dry-run", "--json"])
    )
    assert outline["parameters"] == 785 * 64 + 65 * 10


def test_the_added_family_works(monkeypatch):
    exec(blocks("docs/development.md", "python")[1], names := {"__name__": __name__})
    monkeypatch.setitem(FAMILIES, "SeedOss", names["SEED_OSS"])
    monkeypatch.setitem(families.SAMPLES, "SeedOss", ("seed_oss", {"attention_out_bias": True}))
    reference = families.save(families.configure("SeedOss"), Path("model"))
    flags = "--max-tokens", 8, "--temperature", 0, "--json"
    tokens = invoke("generate", "model", "Hello", *flags).json["tokens"]
    assert tokens == families.continuation(reference, list(b"Hello"), 8)


def test_the_recipes_are_sound():
    Path("mine.toml").write_text(*blocks("docs/training.md", "toml"))
    assert resolve(Path("mine.toml"), Overrides()).train.epochs == 16
    Path("mixed.toml").write_text(*blocks("docs/data.md", "toml"))
    assert first_reading(Path("mixed.toml"), Overrides()).data.weights == (1, 4)


def test_the_client_gets_a_reply(run_examples, tiny):
    settings = Settings(wishes=Wishes(slots=1, context=128, chunks=(16,)), grace_seconds=0)
    with servers.running(Server("tiny", *load_language(tiny, "cpu"), settings)) as site:

        def at_this_server(source):
            assert "http://127.0.0.1:8000" in source or "OpenAI(" not in source
            return source.replace("http://127.0.0.1:8000", site.url)

        run_examples("docs/serving.md", at_this_server)
        assert site.fetch("/metrics").text.count('route="/v1/chat/completions",status="200"')


@pytest.mark.usefixtures("with_hub")
def test_the_quick_start_can_be_followed(rng):
    page = "docs/quickstart.md"
    Path("book.txt").write_text(PAGES[page], encoding="utf-8")
    Path("chats.jsonl").write_text(blocks(page, "json")[0] * 20)
    for name in ("photo", *(f"photos/{kind}/{n}" for kind in ("cat", "dog") for n in range(10))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (40, 40, 3), np.uint8)).save(f"{name}.jpg")
    shorter = {
        "cifar": ["--data", samples.write_files(Path("cifar"), samples.cifar_files())],
        "sft": ["--context", 64, "--set", "eval.samples=0"],
        "resnet18": ["--set", "data.image_size=32"],
    }
    for arguments in commands(page):
        if arguments[0] == "train" and "--resume" not in arguments:
            arguments += ["--steps", 2, "--batch-size", 2, *shorter.get(arguments[1], ())]
        if arguments[0] != "serve":  # which would not end
            outcome = invoke(*arguments)
            assert outcome.code == 0, (arguments, outcome.err)
    assert Path("my-model/model.safetensors").exists() and Path("my-classifier").is_dir()
