"""Recording the kernels of a git revision or of the working tree, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from zoo.base.errors import ZooError

Steps = dict[str, list[tuple[str, str]]]  # each kernel's name and text, by "recipe on target"
_RECORDER = Path("scripts", "process_replay", "recording.py")


class ReplayError(ZooError):
    exit_code = 2  # 1 means that kernels differ


def _git(root: Path, *arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    command = ["git", "-C", str(root), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    except FileNotFoundError:
        raise ReplayError("git is not installed, so there is no revision to read.") from None


def find_commit(root: Path, revision: str) -> str:
    if _git(root, "rev-parse", "--git-dir").returncode:
        raise ReplayError(f"{root} is not a git checkout, so it has no revisions.")
    found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if found.returncode:
        raise ReplayError(
            f"git knows no commit named {revision!r}. Pass a branch, a tag, a hash or HEAD~1."
        )
    return found.stdout.strip()


def record_commit(root: Path, commit: str, targets: Sequence[str], recipes: Sequence[str]) -> Steps:
    with tempfile.TemporaryDirectory(prefix="replay-") as scratch:
        tree, index = Path(scratch, "tree"), str(Path(scratch, "index"))  # not the user's index
        for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={tree}/"]):
            if (done := _git(root, *command, GIT_INDEX_FILE=index)).returncode:
                raise ReplayError(f"git cannot export {commit[:9]}: {done.stderr.strip()}")
        if not (tree / _RECORDER).is_file():
            raise ReplayError(f"{commit[:9]} is older than scripts/replay. Pass a later revision.")
        return record_tree(tree, commit[:9], targets, recipes)


def record_tree(tree: Path, label: str, targets: Sequence[str], recipes: Sequence[str]) -> Steps:
    environment = {name: value for name, value in os.environ.items() if "ENGINE_" not in name}
    with tempfile.TemporaryDirectory(prefix="replay-") as scratch:
        result = Path(scratch, "kernels.json")
        done = subprocess.run(
            [sys.executable, "-P", tree / _RECORDER, result, ",".join(targets), ",".join(recipes)],
            capture_output=True,
            text=True,
            env=environment | {"PYTHONPATH": str(tree)},
        )
        if done.returncode:
            ending = "\n".join(done.stderr.splitlines()[-12:])
            raise ReplayError(f"{label} cannot generate its kernels:\n{ending}")
        return json.loads(result.read_text())
