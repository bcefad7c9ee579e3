"""The engine against the database of operators with which PyTorch tests itself.

    python -m tests.engine.ops.database [NAME ...] [--samples 3] [--seed 0] [--jobs 1]
    python -m tests.engine.ops.database --write-missing

Each sample runs in both libraries. Shapes, dtypes, values, writes to the arguments and gradients
must agree. An operator is "wrong" if one differs, "refused" if only the engine raises, and "absent"
if the engine lacks its name. The second form writes the absent ones into the manual.
"""

import argparse
import collections
import functools
import multiprocessing
import random
import sys
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import engine
from tests.engine.oracle import dtype_in, to_engine, to_torch

MANUAL = Path(__file__).parents[3] / "docs" / "porting.md"
DTYPES = (torch.float32, torch.int64)
# Their results are random or uninitialized, so they have tests of their own.
UNREPEATABLE = (
    *("bernoulli", "cauchy", "empty", "exponential", "geometric", "log_normal", "multinomial"),
    *("new_empty", "normal", "pca_lowrank", "rand", "svd_lowrank", "uniform"),
    *(f"nn.functional.{x}" for x in ("alpha_drop", "dropout", "feature_a", "fractional", "rrelu")),
)
# Where the database's order of arguments is not the function's: the place of each
ORDERS = {"where": (1, 0), "einsum": (1, 0), "nn.functional.embedding": (1, 0)}
ORDERS |= dict.fromkeys(["nn.functional.embedding_bag", "polygamma", "special.polygamma"], (1, 0))
# Among equal integers these may give any one's index. Nor is an eigenvector's sign compared.
PICKS = ("kthvalue", "median", "mode", "nanmedian", "topk")


@functools.cache
def operators():
    """By name, and variant if any. The import takes seconds, so it waits until it is needed."""
    with mock.patch("torch.backends.disable_global_flags"):  # It would freeze them for other tests.
        from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if set(DTYPES) & op.supported_dtypes("cpu"))
    return {op.full_name: op for op in usable if not op.name.startswith(UNREPEATABLE)}


def _attribute(start, path):
    return functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), start)


def function_in(lib, name):
    """The function, or where PyTorch has none the method or the property. None if it is absent."""
    is_function = not name.startswith("__") and callable(_attribute(torch, name))
    found = _attribute(lib if is_function else lib.Tensor, name)
    return found if found is None or callable(found) else found.__get__


def _given_to(lib, value, tensors):
    """A copy of an argument. Its tensors are also appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        copy = value.detach().contiguous().clone().requires_grad_(value.requires_grad)
        tensors.append(copy if lib is torch else to_engine(copy))
        return tensors[-1]
    if isinstance(value, torch.nn.Module):
        return getattr(lib.nn, type(value).__name__)()
    if isinstance(value, dict):
        return {key: _given_to(lib, part, tensors) for key, part in value.items()}
    if isinstance(value, list | tuple):
        kind = lib.Size if isinstance(value, torch.Size) else type(value)
        return kind([_given_to(lib, part, tensors) for part in value])
    if isinstance(value, torch.dtype | torch.memory_format):
        return dtype_in(lib, value)
    return str(value) if isinstance(value, torch.device) else value


def _leaves(value):
    return (
        [x for part in value for x in _leaves(part)] if isinstance(value, list | tuple) else [value]
    )


def _call(lib, op, sample):
    """The results, and the tensors that were given."""
    tensors = []
    args, kwargs = _given_to(lib, [[sample.input, *sample.args], sample.kwargs], tensors)
    if len(args) >= len(order := ORDERS.get(op.name, ())):
        args[: len(order)] = [args[place] for place in order]
    results = _leaves(function_in(lib, op.name)(*args, **kwargs))
    if op.name in PICKS and not results[0].is_floating_point():
        return results[:1], tensors
    return ([results[0], results[1].square()] if op.name == "linalg.eigh" else results), tensors


def _gradients(lib, results, tensors, weights):
    leaves = [x for x in tensors if x.requires_grad]
    used = [n for n in weights if results[n].requires_grad]
    seeds = _given_to(lib, [weights[n] for n in used], [])
    return lib.autograd.grad([results[n] for n in used], leaves, seeds, materialize_grads=True)


def _expected(op, sample):
    """PyTorch's values and gradients, and the weights of the results in the latter."""
    results, tensors = _call(torch, op, sample)
    tracked = [n for n, x in enumerate(results) if torch.is_tensor(x) and x.requires_grad]
    weights = {n: torch.randn(results[n].shape, dtype=results[n].dtype) for n in tracked}
    try:
        gradients = _gradients(torch, results, tensors, weights) if weights else ()
    except RuntimeError:
        gradients, weights = (), {}
    return [*results, *tensors, *gradients], weights


def check(op, sample):
    """The verdict, with a remark. None if PyTorch itself cannot run the sample repeatably."""
    if op.name.endswith("multi_head_attention_forward"):
        sample.args = (*sample.args[:9], 0.0, *sample.args[10:])  # no dropout
    if sample.kwargs.get("dropout_p"):
        return None
    try:
        expected, weights = _expected(op, sample)
    except Exception:
        return None
    try:
        results, tensors = _call(engine, op, sample)
        found = [
            *results,
            *tensors,
            *(_gradients(engine, results, tensors, weights) if weights else ()),
        ]
        engine.realize(*filter(engine.is_tensor, found))
        found = [to_torch(x) if engine.is_tensor(x) else x for x in found]
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"
    is_half = any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in expected)
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=False)):
        is_exact = torch.is_tensor(theirs) and not theirs.is_floating_point()
        rtol, atol = (0, 0) if is_exact else (0.04, 0.04) if is_half else (1e-3, 1e-4)
        try:
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return "wrong", f"value {place} of {len(results)} + {len(tensors)} + gradients: {error}"
    return ("passed", "") if len(found) == len(expected) else ("wrong", "the number of results")


def verdict(name, count=3, seed=0):
    """The worst among `count` samples of each dtype, and what went amiss."""
    op, outcomes = operators()[name], []
    if function_in(engine, op.name) is None:
        return "absent", ""
    for dtype in (x for x in DTYPES if x in op.supported_dtypes("cpu")):
        tracked = op.supports_autograd and dtype.is_floating_point
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=tracked))
            for sample in random.Random(f"{name} {seed}").sample(samples, min(count, len(samples))):
                if outcome := check(op, sample):
                    outcomes.append((outcome[0], f"{outcome[1]:.300} on {sample.summary():.400}"))
    worst = (x for kind in ("wrong", "refused", "passed") for x in outcomes if x[0] == kind)
    return next(worst, ("skipped", ""))


def missing_page():
    """The manual's page, with its last section written anew."""
    groups = collections.defaultdict(set)
    for op in operators().values():
        module, _, name = op.name.rpartition(".")
        is_absent = function_in(engine, op.name) is None and not hasattr(engine.Tensor, op.name)
        if is_absent and not op.name.startswith(("_", "torch.")):
            groups[module].add(name)
    heading = "### Missing operators\n\n"
    page = MANUAL.read_text("utf-8").partition(heading)[0] + heading
    page += (
        "These are in PyTorch's own database of operators, but not in the engine.\n"
        "`python -m tests.engine.ops.database --write-missing` writes this list.\n\n"
    )
    for module, names in sorted(groups.items()):
        listed = ", ".join(f"`{name}`" for name in sorted(names))
        entry = f"- **{module or 'Functions and methods'}:** {listed}"
        page += textwrap.fill(entry, 110, subsequent_indent="  ") + "\n"
    return page


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as div, or max.binary")
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--write-missing", action="store_true")
    options = parser.parse_args()
    if options.write_missing:
        MANUAL.write_text(missing_page(), "utf-8")
        return 0
    known = operators()
    if unknown := set(options.names) - {*known, *(op.name for op in known.values())}:
        parser.error(f"the database has no {', '.join(sorted(unknown))}")
    counts = collections.Counter()
    names = [x for x, op in known.items() if not options.names or {x, op.name} & {*options.names}]
    judge = functools.partial(verdict, count=options.samples, seed=options.seed)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        verdicts = (pool.map if options.jobs > 1 else map)(judge, names)
        for name, (kind, remark) in zip(names, verdicts, strict=True):
            counts[kind] += 1
            remark = " ".join(remark.split()) if kind in ("wrong", "refused") else ""
            print(kind, name, remark, flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
