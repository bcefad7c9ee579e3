"""The public names are a promise, so a change to them must be meant.

Each is one of PyTorch's, or is shown in the manual. After adding one, write the list
anew with `python tests/test_public_names.py`.
"""

import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[1]
LIST = Path(__file__).with_name("public_names.txt")


def public_modules():
    packages = "engine", "zoo", "zoo_torch"
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        if re.search(r"^__all__\b", path.read_text("utf-8"), re.MULTILINE):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield import_module(".".join(parts).removesuffix(".__init__"))


def public_names():
    return sorted(f"{each.__name__}.{name}" for each in public_modules() for name in each.__all__)


def test_the_public_names_are_the_listed_ones():
    assert public_names() == LIST.read_text("utf-8").split()


def is_pytorchs(name):
    if not name.startswith(("engine.", "zoo.optim")):
        return False
    try:
        resolve_name(f"torch.{name.partition('.')[2]}")
    except (AttributeError, ImportError):
        return False
    return True


def test_the_manual_shows_each_name_that_pytorch_lacks():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))
    ours = [name for name in public_names() if not is_pytorchs(name)]
    assert [name for name in ours if name.rpartition(".")[2] not in shown] == []


def test_each_public_name_exists():
    missing = [(m.__name__, n) for m in public_modules() for n in m.__all__ if not hasattr(m, n)]
    assert missing == []


def test_no_public_module_lies_in_a_private_one():
    modules = {each.__name__ for each in public_modules()}
    assert {name.rpartition(".")[0] for name in modules if "." in name} <= modules


@pytest.mark.parametrize("module", ["optim", "optim.lr_scheduler"])
def test_the_zoos_optimizers_are_the_engines(module):
    zoos, engines = (import_module(f"{package}.{module}") for package in ("zoo", "engine"))
    assert zoos.__all__ == engines.__all__
    classes = set(engines.__all__) - {"lr_scheduler"}
    assert all(getattr(zoos, name) is getattr(engines, name) for name in classes)


if __name__ == "__main__":
    LIST.write_text("".join(f"{name}\n" for name in public_names()), "utf-8")
