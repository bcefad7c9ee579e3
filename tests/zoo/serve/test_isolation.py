"""One client can neither end the server, nor stall or read another."""

import importlib
import json
import socket
import sys
import tracemalloc
from functools import partial
from http.client import HTTPConnection

import pytest

from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, COMPLETIONS, HELLO, error_of, finish, schema_format
from zoo.base.sandbox import MEMORY, Lost, Sandbox

SHORT = {"messages": HELLO, "prompt": "Hello", "max_tokens": 3}


def chain(length, link):
    """A schema of definitions that each refer to the next."""
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "string"}}, "$ref": "#/$defs/d0"}


def array_of(items):
    return {"type": "array", "items": items}


def test_a_sandbox_bounds_time_and_memory_and_starts_again():
    sandbox = Sandbox(partial(importlib.import_module, "builtins"))
    with pytest.raises(Lost) as raised:
        sandbox.call(0.05, "pow", 7, 10**9)
    assert raised.value.timed_out
    assert sandbox.call(servers.PATIENCE, "bytes", 2) == bytes(2)
    if sys.platform == "linux":
        with pytest.raises(MemoryError):
            sandbox.call(servers.PATIENCE, "bytearray", 2 * MEMORY)
    sandbox.close()


def test_a_grammar_that_ends_its_process_costs_no_other_reply(server, actor, monkeypatch):
    grammars = server.served.grammars
    monkeypatch.setattr(grammars, "_hosts", grammars._hosts[:1])  # so that all must share one
    deep, masks, choose = chain(20_000, array_of), [], actor.choose

    def step(step, choosers):
        masks.append(int.from_bytes(choosers[0].mask, "little"))
        if len(masks) == 2:
            error = error_of(site.fetch(CHAT, SHORT | {"response_format": schema_format(deep)}))
            assert (error["param"], error["code"]) == ("response_format", "too_complex")
        return choose(step, choosers)

    actor.says("abcd")
    actor.choose = step
    with servers.running(server, actor) as site:
        assert site.say(extra_body={"guided_choice": ["abcd"]}) == "abcd"
    assert masks[:4] == [1 << letter for letter in b"abcd"]


def test_a_grammar_that_takes_too_long_is_refused(stage, monkeypatch):
    monkeypatch.setattr("zoo.serve.grammar.SECONDS", 0.001)
    choices = [f"word {number}" for number in range(50_000)]
    assert "seconds" in error_of(stage.fetch(CHAT, SHORT | {"guided_choice": choices}))["message"]


def test_the_cache_is_kept_apart_by_token_and_by_salt(site):
    def cached(token, **fields):
        body = SHORT | {"prompt": "The code of my locker is 4417, remember."} | fields
        reply = json.loads(site.fetch(COMPLETIONS, body, Authorization=f"Bearer {token}").text)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    senders = [("a", {}), ("b", {}), ("", {}), ("a", {"cache_salt": "b"}), ("ab", {})]
    assert [cached(token, **fields) for token, fields in senders] == [0] * 5
    assert [cached(token, **fields) for token, fields in senders] == [32] * 5
    assert [cached("a", cache_prompt=False) for _ in range(2)] == [0, 0]


def test_a_client_that_fills_the_queue_does_not_shut_out_another(stage, actor):
    actor.gate.clear()
    admitted = [stage.open(CHAT, SHORT) for _ in range(3)]
    stage.wait_for(active_requests=3)
    admitted.append(stage.open(CHAT, SHORT, Authorization="Bearer another"))
    stage.wait_for(active_requests=4)
    for headers in ({}, {"Authorization": "Bearer another"}):
        error_of(stage.fetch(CHAT, SHORT, **headers), 429)
    actor.gate.set()
    assert [finish(each).status for each in admitted] == [200] * 4


def test_a_clients_large_bodies_are_bounded_together(stage, actor, monkeypatch):
    monkeypatch.setattr("zoo.serve.clients.BODIES", 300_000)
    monkeypatch.setattr("zoo.serve.clients.BODIES_FOR_A_CLIENT", 250_000)
    large = SHORT | {"user": "x" * 200_000}
    actor.gate.clear()
    admitted = [stage.open(CHAT, large)]
    stage.wait_for(active_requests=1)
    error_of(stage.fetch(CHAT, large), 429)
    admitted += [stage.open(CHAT, SHORT), stage.open(CHAT, large, Authorization="Bearer another")]
    stage.wait_for(active_requests=3)
    actor.gate.set()
    assert [finish(each).status for each in admitted] == [200] * 3


def test_a_body_of_countless_arrays_is_not_parsed(stage):
    assert "brackets" in error_of(stage.fetch(CHAT, {"a": [[]] * 2**18}))["message"]


def test_a_stream_that_nobody_reads_pauses_and_then_goes_on(stage):
    connection = HTTPConnection(stage.authority)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
    connection.sock.connect((connection.host, connection.port))
    body = SHORT | {"stream": True, "n": 16, "max_tokens": 900}
    connection.request("POST", COMPLETIONS, json.dumps(body))
    connection.sock.recv(1, socket.MSG_PEEK)
    stage.wait_for(paused_requests=1, running_sequences=0, waiting_sequences=0)
    assert stage.say(max_tokens=2) == "AA"
    *events, _, _ = finish(connection).text.split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == "A" * 16 * 900
    assert stage.metrics()["zoo_paused_requests"] == 0


def test_a_stream_that_stays_unread_is_dropped(stage, monkeypatch):
    monkeypatch.setattr("zoo.serve.writing.UNREAD_SECONDS", 0.01)
    connection = stage.open(COMPLETIONS, SHORT | {"stream": True, "n": 128, "max_tokens": 900})
    stage.wait_for(cancelled_requests_total=1, active_requests=0, paused_requests=0)
    connection.close()


def test_many_choices_share_a_prompts_scores_and_are_written_bit_by_bit(site):
    body = {"prompt": [7] * 200, "echo": True, "logprobs": 20, "max_tokens": 0}
    (alone,) = json.loads(site.fetch(COMPLETIONS, body).text)["choices"]
    tracemalloc.start()
    try:
        connection = site.open(COMPLETIONS, body | {"n": 32})
        response = connection.getresponse()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    content = response.read()
    connection.close()
    assert peak < len(content) / 2
    assert json.loads(content)["choices"] == [alone | {"index": number} for number in range(32)]


def test_a_request_for_too_many_scores_is_refused(stage, monkeypatch):
    monkeypatch.setattr("zoo.serve.job.MAX_SCORED", 1000)
    body = {"messages": HELLO, "logprobs": True, "n": 2}
    assert error_of(stage.fetch(CHAT, body))["param"] == "logprobs"
