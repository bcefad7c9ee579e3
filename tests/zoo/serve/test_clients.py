"""OpenAI's Agents SDK and LangChain, on loopback, with their tracing off."""

import asyncio
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from tests.zoo.agreement import assert_close
from tests.zoo.language.test_chat_templates import source
from tests.zoo.serve import servers

pytestmark = pytest.mark.exhaustive  # Both are slow to import.

CALLS = {  # exactly as the templates write them, since an agent's tools are strict
    "qwen3": "<think>Hm.</think>"
    '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>',
    "qwen3_5_think": "Hm.</think><tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n"
    "<parameter=b>\n3\n</parameter>\n</function>\n</tool_call>",
}


class Verdict(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_cold: bool


def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"sum={a + b}"


@pytest.fixture(autouse=True)
def _nothing_leaves(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture(params=CALLS)
def scripted(request, server, actor):
    """Its model calls `add`, and answers once the prompt has the result."""
    tokenizer = servers.with_template(server, source(request.param))
    encode, call = tokenizer.encode_chat, CALLS[request.param]

    def cue(*arguments, **variables):
        tokens = encode(*arguments, **variables)
        thought = call.partition("<tool_call>")[0]
        actor.says(f"{thought}It is 5." if "sum=5" in tokenizer.prompts[-1] else call)
        return tokens

    tokenizer.encode_chat = cue
    with servers.running(server, actor, tokenizer, context=4096) as site:
        yield site


def run_agent(site, api, stream=False, run=None, **settings):
    import agents

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                "Helper", instructions="Help.", model=kind("any", client), **settings
            )
            if not stream:
                return await agents.Runner.run(agent, "2 + 3?", **run or {})
            result = agents.Runner.run_streamed(agent, "2 + 3?")
            assert [event async for event in result.stream_events()]
            return result

    return asyncio.run(main())


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_an_agent_uses_a_tool(scripted, api):
    from agents import function_tool

    ways = [{}, {"stream": True}] + [{"run": {"auto_previous_response_id": True}}] * (api != "chat")
    for way in ways:
        result = run_agent(scripted, api, tools=[function_tool(add)], **way)
        assert result.final_output == "It is 5."
        assert "reasoning_item" in {item.type for item in result.new_items}


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_an_agent_gets_its_output_type_and_its_required_call(site, api):
    import agents

    assert isinstance(run_agent(site, api, output_type=Verdict).final_output, Verdict)

    def judge(verdict: Verdict) -> str:
        return verdict.city

    settings = {"model_settings": agents.ModelSettings(tool_choice="required")}
    settings |= {"tools": [agents.function_tool(judge)], "tool_use_behavior": "stop_on_first_tool"}
    assert run_agent(site, api, **settings).final_output in ("Oslo", "Lima")


def test_an_agent_needs_only_the_address(stage, actor, monkeypatch):
    import agents

    agents.set_tracing_disabled(True)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{stage.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    actor.says("Hi.")
    assert asyncio.run(agents.Runner.run(agents.Agent("Helper"), "Hello")).final_output == "Hi."


def chat_model(site, responses, **settings):
    from langchain_openai import ChatOpenAI

    where = {"base_url": f"{site.url}/v1", "api_key": "unused", "model": "any"}
    return ChatOpenAI(**where, use_responses_api=responses, max_retries=0, **settings)


@pytest.mark.parametrize("responses", [False, True])
def test_a_langchain_agent_uses_a_tool(scripted, responses):
    from langchain.agents import create_agent

    for streaming in (False, True):
        agent = create_agent(chat_model(scripted, responses, streaming=streaming), [add])
        *_, call, result, answer = agent.invoke({"messages": [("user", "2 + 3?")]})["messages"]
        assert call.tool_calls[0]["args"] == {"a": 2, "b": 3}
        assert (result.content, answer.text) == ("sum=5", "It is 5.")


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_streams_and_gets_structured_output(site, responses):
    short = chat_model(site, responses, temperature=0, max_tokens=12)
    assert (
        "".join(x.text for x in short.stream("Hello")) == short.invoke("Hello").text == site.say()
    )
    for method in ("json_schema", "function_calling"):
        model = chat_model(site, responses).with_structured_output(Verdict, method=method)
        assert isinstance(model.invoke("Hello"), Verdict)


def test_langchain_embeds(site):
    from langchain_openai import OpenAIEmbeddings

    where = {"base_url": f"{site.url}/v1", "api_key": "unused", "model": "any"}
    found = OpenAIEmbeddings(**where, check_embedding_ctx_length=False).embed_documents(["a", "b"])
    wanted = site.client.embeddings.create(model="any", input=["a", "b"]).data
    assert_close(found, np.array([each.embedding for each in wanted]))
