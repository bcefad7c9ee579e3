"""/v1/responses, through OpenAI's client, whose types must fit every object and event."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.zoo.language.test_chat_templates import source
from tests.zoo.serve import servers
from tests.zoo.serve.servers import HELLO, RESPONSES, error_of
from tests.zoo.serve.test_tools import PLACE
from zoo.serve.responses.store import Store, Stored

TOOL = {"type": "function", "name": "weather", "parameters": PLACE, "strict": False}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture
def qwen(server, actor):
    """A site whose prompts are noted in `prompts`."""
    tokenizer = servers.with_template(server, source("qwen3"))
    with servers.running(server, actor, tokenizer, context=2048) as site:
        site.prompts = tokenizer.prompts
        yield site


def create(site, given="Hello", **options):
    return site.client.responses.create(model="any", input=given, **options)


def test_a_response_is_the_chats_reply(site):
    chat = site.chat([{"role": "system", "content": "Be brief."}, *HELLO], logprobs=True)
    options = {"instructions": "Be brief.", "max_output_tokens": 12, "temperature": 0}
    response = create(site, **options, include=["message.output_text.logprobs"])
    Response.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    counts = response.usage.input_tokens, response.usage.output_tokens
    assert counts == (chat.usage.prompt_tokens, 12)
    logprobs = [each.logprob for each in response.output[0].content[0].logprobs]
    assert logprobs == pytest.approx(
        [x.logprob for x in chat.choices[0].logprobs.content], abs=1e-4
    )
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    assert create(site, parts, **options).output_text == response.output_text


def test_verbosity_is_a_hint_and_the_response_says_what_held(stage):
    assert create(stage, text={"verbosity": "low"}, max_output_tokens=1).text.verbosity == "medium"


def test_a_stream_of_reasoning_words_and_calls(qwen, actor):
    actor.says(f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}\n{CALL}")
    with qwen.client.responses.stream(model="any", input="Hello", tools=[TOOL]) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [each.sequence_number for each in events] == list(range(len(events)))
    for whole in (final, create(qwen, tools=[TOOL])):
        thought, message, *calls = whole.output
        assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Looking.")
        assert [(x.name, x.arguments) for x in calls] == [("weather", '{"city": "Oslo"}')] * 2
        assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == (
            "completed",
            3,
        )
    for kind, text in [("reasoning_text", "Hm."), ("output_text", "Looking.")]:
        assert "".join(x.delta for x in events if x.type == f"response.{kind}.delta") == text
    raw = qwen.fetch(RESPONSES, {"input": "Hello", "tools": [TOOL], "stream": True}).text
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for event in raw.strip().split("\n\n"):
        name, data = (line.partition(": ")[2] for line in event.split("\n"))
        assert adapter.validate_json(data).type == name


def test_each_way_to_go_on_gives_the_prompt_of_the_same_chat(qwen, actor):
    actor.says(f"<think>Hm.</think>Looking.{CALL}")
    first = create(qwen, tools=[TOOL], instructions="Forgotten.")
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}
    function = {"name": "weather", "arguments": call.arguments}
    turn = {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm."}
    chat = [
        *HELLO,
        turn | {"tool_calls": [{"function": function}]},
        {"role": "tool", "content": "-3"},
    ]
    nested = {"type": "function", "function": {k: x for k, x in TOOL.items() if k != "type"}}
    qwen.chat(chat, tools=[nested])
    wanted, references = (
        qwen.prompts[-1],
        [{"type": "item_reference", "id": x.id} for x in first.output],
    )
    assert "Hm." in wanted
    for given, previous in [
        ([result], first.id),
        ([*HELLO, *first.output, result], None),
        ([*HELLO, *references, result], None),
    ]:
        create(qwen, given, tools=[TOOL], previous_response_id=previous, max_output_tokens=1)
        assert qwen.prompts[-1] == wanted


def test_a_response_is_kept_for_its_client_alone(stage, actor):
    actor.says("")
    responses, kept = stage.client.responses, create(stage)
    assert (kept.output_text, responses.retrieve(kept.id)) == ("", kept)
    error_of(stage.fetch(f"{RESPONSES}/{kept.id}?stream=true", Authorization="Bearer unused"))
    stranger = {"Authorization": "Bearer another"}
    for method in ("GET", "DELETE"):
        error_of(stage.fetch(f"{RESPONSES}/{kept.id}", None, method, **stranger), 404)
    for body in ({"previous_response_id": kept.id}, {"input": [{"id": kept.output[0].id}]}):
        error_of(stage.fetch(RESPONSES, {"input": "Hi"} | body, **stranger), 404)
    responses.delete(kept.id)
    for gone in (kept.id, create(stage, store=False).id):
        with pytest.raises(openai.NotFoundError) as raised:
            create(stage, previous_response_id=gone)
        assert raised.value.code == "previous_response_not_found"


def test_a_full_store_takes_from_the_client_that_holds_the_most(monkeypatch):
    monkeypatch.setattr("zoo.serve.responses.store.MOST_BYTES", 100)
    store = Store()
    for client, identity in [(b"few", "a"), *((b"many", str(n)) for n in range(50))]:
        store.put(client, Stored({"id": identity}, []))
    assert store.get(b"few", "a") and store.get(b"many", "49")
    with pytest.raises(Exception, match="not stored"):
        store.get(b"many", "0")


def test_forms_and_required_calls_are_enforced(site):
    form = {"type": "json_schema", "name": "place", "schema": PLACE | {"maxProperties": 1}}
    jsonschema.validate(json.loads(create(site, text={"format": form}).output_text), PLACE)
    for choice in ("required", {"type": "function", "name": "weather"}):
        (call,) = create(site, tools=[TOOL], tool_choice=choice).output
        jsonschema.validate(json.loads(call.arguments), PLACE)


def test_a_failure_in_a_stream_is_raised_by_the_client(site):
    impossible = {"guided_choice": ["a"], "allowed_token_ids": [1]}
    with pytest.raises(openai.APIError, match="no token may come next"):
        list(create(site, stream=True, extra_body=impossible))


def test_what_cannot_be_done_is_named(stage):
    picture = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    orphan = [{"type": "function_call_output", "call_id": "a", "output": ""}]
    for fields, param in [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": "x" * 2000}, "input"),
        ({"input": picture}, "input[0].content[0].type"),
        ({"input": orphan}, "input[0].call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"n": 2}, "n"),
    ]:
        assert error_of(stage.fetch(RESPONSES, {"input": "Hi"} | fields))["param"] == param
