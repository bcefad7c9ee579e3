"""The processes that compile beside the main one."""

import functools
import shutil
import threading
import time

import pytest

from engine.base.errors import CompileError
from engine.targets import registry
from engine.targets.llvm import pool


@pytest.fixture
def processes(monkeypatch):
    """Those that start. There is one helper at a time, from the first source on."""
    started, plain = [], pool.subprocess.Popen

    def popen(*arguments, **options):
        started.append(plain(*arguments, **options))
        return started[-1]

    registry.get("cpu")
    monkeypatch.setenv("ENGINE_THREADS", "2")
    monkeypatch.setattr(pool.subprocess, "Popen", popen)
    monkeypatch.setattr(pool, "_KERNELS_PER_PROCESS", 1)
    monkeypatch.setattr(pool, "_helpers_of", functools.cache(lambda process: pool._Helpers()))
    return started


def source(name, body="ret void"):
    return f"define void @{name}() {{\n{body}\n}}"


def compiled(name, waits=False, body="ret void"):
    """If it `waits`, only a helper can have done it."""
    found, done = {}, threading.Event()

    def keep(key, binary):
        found[key] = binary
        done.set()

    with pool.CompilePool(registry.get("cpu").target, keep) as add:
        add(name, source(name, body))
        assert not waits or done.wait(60)
    return found[name]


def test_a_helper_serves_the_next_plan_too_and_then_ends(processes):
    assert b"first" in compiled("first", waits=True) and b"second" in compiled("second", waits=True)
    (process,) = processes
    assert process.wait(60)


def test_what_a_helper_fails_at_is_compiled_here(processes):
    compiled("first", waits=True)
    processes[0].kill()
    assert b"second" in compiled("second")
    with pytest.raises(CompileError, match="LLVM rejected"):
        compiled("third", body="nonsense")


def test_the_first_sources_go_to_a_helper_that_starts_later(processes, monkeypatch):
    monkeypatch.setattr(pool, "_KERNELS_PER_PROCESS", 3)
    kept = threading.Semaphore(0)
    with pool.CompilePool(registry.get("cpu").target, lambda *_: kept.release()) as add:
        for name in "abc":
            add(name, source(name))
        assert all(kept.acquire(timeout=60) for _ in "abc")


def test_a_helper_that_cannot_run_is_not_started_again_and_again(processes, monkeypatch):
    monkeypatch.setattr(pool.sys, "executable", shutil.which("false"))
    kept = {}
    with pool.CompilePool(registry.get("cpu").target, kept.__setitem__) as add:
        for name in "abcdef":
            add(name, source(name))
            time.sleep(0.02)
    assert (len(kept), len(processes)) == (6, 1)
