"""Bad requests, limits, guards, clients that leave, and the command itself."""

import gzip
import json
import socket
from dataclasses import replace

import openai
import pytest

import zoo
from tests.zoo.conftest import invoke
from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, COMPLETIONS, HELLO, error_of, finish, schema_format
from zoo.decoding.capacity import Capacity, cache_bytes
from zoo.decoding.sizing import Wishes, choose_capacity
from zoo.serve.guards import Access
from zoo.serve.intake import MAX_BODY_BYTES

SHORT = {"messages": HELLO, "prompt": "Hello", "max_tokens": 3}
ENDLESS = SHORT | {"max_tokens": 900}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def test_a_bad_field_is_named(stage):
    part = {"role": "user", "content": [{"type": "image_url"}]}
    for route, change, param in [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [*HELLO, {"role": "wizard", "content": ""}]}, "messages[1].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [part]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"top_p": 1.1}, "top_p"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"stream": "true"}, "stream"),
        (CHAT, {"stop": ["a"] * 17}, "stop"),
        (CHAT, {"logit_bias": {"262": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"functions": [{}]}, "functions"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"response_format": schema_format({"type": "banana"})}, "response_format"),
        (CHAT, {"response_format": schema_format({"$ref": "#/absent"})}, "response_format"),
        (COMPLETIONS, {"prompt": [262]}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
        (COMPLETIONS, {"suffix": "."}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
    ]:
        error = error_of(stage.fetch(route, SHORT | change))
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert param in error["message"]


def test_no_value_in_any_place_fails_the_server(stage):
    def changed(value):
        yield from (None, True, -1, 1e308, 10**30, "", "\ud800", [], [[]], {}, {"type": []})
        if isinstance(value, dict):
            yield from (value | {key: new} for key in value for new in changed(value[key]))
        elif isinstance(value, list):
            yield from ([new, *value[1:]] for new in changed(value[0]))

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": [{"type": "text", "text": ""}], "tool_calls": [call]}
    common = {"stop": ["x"], "logit_bias": {"1": 1}, "n": 1, "seed": 1, "top_k": 1, "top_p": 1}
    chat = {"messages": [turn], "tools": [TOOL], "tool_choice": "auto", "max_tokens": 1}
    for route, body in ((CHAT, chat | common), (COMPLETIONS, {"prompt": [[1]], "echo": True})):
        for each in changed(body):
            assert stage.fetch(route, each, "POST").status in (200, 400), each


def test_bad_bodies(stage, caplog):
    for content in (b"", b'{"messages": [', b"\xff\xfe\xfd", b'{"n": NaN}', b"9" * 5000):
        assert "not valid JSON" in error_of(stage.fetch(CHAT, content))["message"]
    for depth in (33, 100_000):
        assert "32 levels" in error_of(stage.fetch(CHAT, b"[" * depth + b"]" * depth))["message"]
    large = b" " * (MAX_BODY_BYTES + 1)
    error_of(stage.fetch(CHAT, large), 413)
    error_of(stage.fetch(CHAT, gzip.compress(large), Content_Encoding="gzip"), 413)
    error_of(stage.fetch(CHAT, b"plain", Content_Encoding="gzip"))
    long = {"messages": [{"role": "user", "content": "a" * 2**20}], "prompt": "a" * 2**20}
    for route in (CHAT, COMPLETIONS):
        assert "characters" in error_of(stage.fetch(route, long))["message"]
    for encoding in ("utf-8-sig", "utf-16"):  # as Windows saves a file for curl
        assert stage.fetch(CHAT, json.dumps(SHORT).encode(encoding)).status == 200
    assert not [record for record in caplog.records if record.exc_info]


def test_the_other_routes(stage):
    (model,) = stage.client.models.list()
    assert stage.client.models.retrieve("tiny") == model
    assert error_of(stage.fetch("/v1/models/a/b"), 404)["code"] == "model_not_found"
    error_of(stage.fetch("/v1/images", {}), 404)
    error_of(response := stage.fetch(CHAT), 405)
    assert response.headers["Allow"] == "POST"
    stage.chat(max_tokens=7)
    metrics = stage.metrics()
    assert (metrics["zoo_generated_tokens_total"], metrics["zoo_first_token_seconds_count"]) == (
        7,
        1,
    )
    assert 'zoo_requests_total{route="other",status="404"} 1' in stage.fetch("/metrics").text


def test_requests_queue_up_to_a_limit_while_health_answers(stage, actor):
    actor.gate.clear()
    admitted = [stage.open(CHAT, SHORT) for _ in range(3)]
    stage.wait_for(active_requests=3)
    error_of(response := stage.fetch(CHAT, SHORT), 429)
    assert response.headers["Retry-After"]
    assert stage.fetch("/health").status == 200
    actor.gate.set()
    assert [finish(each).status for each in admitted] == [200] * 3
    assert stage.fetch(CHAT, SHORT).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(stage, actor, stream):
    steps, decode = [], actor.decode
    actor.decode = lambda rows: (steps.append(rows), decode(rows))[1]
    actor.gate.clear()
    connection = stage.open(CHAT, ENDLESS | {"stream": stream, "n": 3})
    stage.wait_for(running_sequences=2, waiting_sequences=1)
    connection.close()
    stage.wait_for(cancelled_requests_total=1)
    actor.gate.set()
    stage.wait_for(running_sequences=0, waiting_sequences=0, available_pages=actor.capacity.pages)
    assert len(steps) == 1


def test_a_failed_step_fails_its_requests_and_no_others(stage, actor):
    actor.lines = []  # which its step divides by
    assert error_of(stage.fetch(CHAT, SHORT), 500)["type"] == "server_error"
    with pytest.raises(openai.APIError, match="the model failed"):
        stage.pieces()
    actor.says("Well")
    assert stage.say() == "Well"


@pytest.mark.parametrize(("grace_seconds", "status"), [(0, 503), (servers.PATIENCE, 200)])
def test_a_shutdown_answers_the_requests_under_way(server, actor, grace_seconds, status):
    def decode(rows):
        if grace_seconds:  # A step ends only when the shutdown has begun.
            while site.fetch("/health").status == 200:
                pass
        else:  # It ends only when the request has been answered.
            connection.sock.recv(1, socket.MSG_PEEK)

    actor.gate.clear()
    actor.decode = lambda rows: actor.gate.wait() and decode(rows)
    with servers.running(server, actor, grace_seconds=grace_seconds) as site:
        connection = site.open(CHAT, SHORT)
        site.wait_for(running_sequences=1)
        actor.gate.set()
    assert finish(connection).status == status


def test_an_api_key(server, actor):
    with servers.running(server, actor, access=Access(["secret", "other"])) as site:
        for path in ("/v1/models", "/metrics", "/absent"):
            for header in ("", "Bearer secre", "Basic secret", "Bearer sécret"):
                assert error_of(site.fetch(path, Authorization=header), 401)["code"]
        with pytest.raises(openai.AuthenticationError):
            site.chat()
        for key in ("secret", "other"):
            assert site.fetch(CHAT, SHORT, Authorization=f"Bearer {key}").status == 200
        assert site.fetch(CHAT, SHORT, Authorization="Bearer other", Host="a.example").status == 200
        error_of(site.fetch("/health", Host="a.example"), 403)
        assert site.fetch("/health").status == site.fetch("/").status == 200


def test_other_sites_are_refused(stage):
    for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
        for method in ("POST", "OPTIONS"):
            error_of(response := stage.fetch(CHAT, SHORT, method, Origin=origin), 403)
            assert "Access-Control-Allow-Origin" not in response.headers
    for host in (
        "site.example",
        "127.0.0.1.site.example",
        "localhost@site.example",
        "internal.example",
    ):
        error_of(stage.fetch(CHAT, SHORT, Host=host, Origin=f"http://{host}"), 403)
    for host in (
        stage.authority,
        "localhost:8000",
        "[::1]:8000",
        "host.docker.internal:8000",
        "0.0.0.0",
    ):
        assert stage.fetch(CHAT, SHORT, Host=host, Origin=f"http://{host}").status == 200


def test_an_origin_can_be_allowed(server, actor):
    origin = "https://app.example"
    with servers.running(server, actor, access=Access(["key"], [origin])) as site:
        asked = {"Origin": origin, "Access_Control_Request_Headers": "authorization, x-client"}
        preflight = site.fetch(CHAT, None, "OPTIONS", **asked)
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, x-client"
        headers = {"Origin": origin, "Authorization": "Bearer key", "Host": "app.example"}
        for response in (preflight, site.fetch(CHAT, SHORT | {"stream": True}, **headers)):
            assert response.status < 300
            assert response.headers["Access-Control-Allow-Origin"] == origin
        error_of(site.fetch(CHAT, SHORT, **headers | {"Origin": origin + ".example"}), 403)


def test_the_cache_fits_the_memory(loaded, monkeypatch):
    model = loaded[0]
    monkeypatch.setattr(
        "engine.memory_info", lambda _: (40 * cache_bytes(model, Capacity(1, 1)), 2**40)
    )
    capacity = choose_capacity(model, settings := Wishes())
    assert (capacity.pages, capacity.context) == (20, 320)
    assert choose_capacity(model, replace(settings, context=480)).pages == 30
    with pytest.raises(zoo.ZooError, match="room to cache 640 tokens, not 1,024"):
        choose_capacity(model, replace(settings, context=1024))


def test_bad_options_fail_at_once(tiny, stage):
    def serve(*options):
        return invoke("serve", tiny[0], "--device", "cpu", "--port", 0, *options)

    assert serve("--port", stage.authority.partition(":")[2]).refused("in use", "--port")
    assert serve("--api-key", "").refused("--api-key")
    assert serve("--allow-origin", "app.example").refused("--allow-origin")
    assert serve("--context", 2000).refused("1,024")
    assert serve("--context", 100, "--cache-tokens", 50).refused("--cache-tokens")
    assert serve("--quantize", "int3").refused("quantize", "int3")
