"""Many mixed requests, a tenth cancelled and a tenth malformed: no 500, no hang, flat memory."""

import asyncio
import json
import random
from collections import Counter
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.race import Options
from benchmarks.serving_process import running_server
from benchmarks.tables import print_table
from zoo.serve.server import Settings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
EXPECTED = {"whole 200", "cancelled", "malformed 400"}
HANG_SECONDS = 300
STAGES = 5  # Memory is read after each. The first warms the allocators.
MOST_GROWTH = 0.02

_WORDS = [
    "river",
    "stone",
    "why",
    "the",
    "猫",
    "🙂",
    "<|endoftext|>",
    "seven",
    "blue",
    "\n",
    "under",
]
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_TOOL = {"type": "function", "function": {"name": "report", "parameters": _SCHEMA}}
_SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.8, "seed": 1},
    {"top_k": 5},
    {"n": 2},
    {"stop": ["e", "\n"]},
    {"presence_penalty": 1, "frequency_penalty": 0.5},
    {"logit_bias": {"65": 5}},
]
_FOR_ROUTE = {
    CHAT: [
        {"logprobs": True, "top_logprobs": 3},
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
        {"tools": [_TOOL], "tool_choice": "required"},
    ],
    COMPLETIONS: [{"echo": True, "logprobs": 1}, {"prompt": [[1, 2, 3], [4]]}],
}
_FAULTS = [
    {"messages": [], "prompt": []},
    {"messages": [{"role": "wizard"}], "prompt": [-1]},
    {"temperature": "hot"},
    {"max_tokens": 10**9},
    {"n": 10**6},
    {"stop": [7]},
    {"logit_bias": {"x": 1}},
    {
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "banana"}}},
    },
]


def soak(options: Options) -> bool:
    name, count = options.model or "tiny", options.requests or 2000
    clients, outcomes, readings = options.clients or 32, Counter(), []
    how = options.device, options.dtype, options.quantize
    with running_server(name, *how, Settings()) as (url, _):
        for stage in range(STAGES):
            numbers = range(count * stage // STAGES, count * (stage + 1) // STAGES)
            found, metrics = asyncio.run(run_mix(url, numbers, clients))
            outcomes += found
            readings.append(metrics["process_resident_memory_bytes"])
    growth = readings[-1] / readings[0] - 1
    print(f"\n{name}: {count:,} requests from {clients} clients")
    print_table(["outcome", "requests"], [[key, str(n)] for key, n in sorted(outcomes.items())])
    print(
        f"  the server's MiB after each stage: {', '.join(f'{x / 2**20:,.1f}' for x in readings)}"
    )
    return outcomes.keys() <= EXPECTED and growth <= MOST_GROWTH


async def run_mix(url: str, numbers: range, clients: int) -> tuple[Counter[str], dict[str, float]]:
    """Counts the outcomes, and gives the metrics once every page has come back."""
    outcomes, pending = Counter(), iter(numbers)

    async def client(session: aiohttp.ClientSession) -> None:
        for number in pending:
            try:
                outcome = await asyncio.wait_for(_send(session, number), HANG_SECONDS)
            except (TimeoutError, aiohttp.ClientError) as error:
                outcome = type(error).__name__
            outcomes[outcome] += 1

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
        async with asyncio.timeout(HANG_SECONDS):
            while True:
                async with session.get("/metrics") as response:
                    metrics = read_metrics(await response.text())
                if metrics["zoo_available_pages"] == metrics["zoo_cache_pages"]:
                    return outcomes, metrics
                await asyncio.sleep(0.05)


def read_metrics(text: str) -> dict[str, float]:
    families = text_string_to_metric_families(text)
    return {each.name: each.value for x in families for each in x.samples if not each.labels}


async def _send(session: aiohttp.ClientSession, number: int) -> str:
    dice = random.Random(number)
    route, body = _make_request(dice)
    if number % 10 == 0:
        is_free = not body.keys() & {"response_format", "tools"}
        return await _cancel(session, route, body | {"max_tokens": 48, "ignore_eos": is_free}, dice)
    if number % 10 == 1:
        text = json.dumps(body)
        broken = [text[: dice.randrange(len(text))], "[" * 5000, b"\xff\xfe\xfd"]
        data = dice.choice([*broken, *(json.dumps(body | fault) for fault in _FAULTS)])
        async with session.post(route, data=data) as response:
            return f"malformed {response.status}"
    async with session.post(route, json=body) as response:
        text = await response.text()
    if body["stream"] and response.ok:
        *chunks, done = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
        is_whole = done == "[DONE]" and "error" not in json.loads(chunks[-1])
    else:
        is_whole = "usage" in json.loads(text)
    return f"{'whole' if is_whole else 'broken'} {response.status}"


async def _cancel(
    session: aiohttp.ClientSession, route: str, body: dict[str, Any], dice: random.Random
) -> str:
    """Leaves after the first chunk, or else at a random moment."""
    try:
        async with asyncio.timeout(None if body["stream"] else dice.uniform(0, 0.1)):
            response = await session.post(route, json=body)
            await response.content.readline()
    except TimeoutError:
        return "cancelled"
    response.close()
    return "cancelled" if response.ok else f"cancelled {response.status}"


def _make_request(dice: random.Random) -> tuple[str, dict[str, Any]]:
    route, text = (
        dice.choice([CHAT, COMPLETIONS]),
        " ".join(dice.choices(_WORDS, k=dice.randrange(9))),
    )
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages} if route == CHAT else {"prompt": text}
    body |= {"max_tokens": dice.randint(1, 24), "stream": dice.random() < 0.5}
    for extra in dice.sample(_SETTINGS + _FOR_ROUTE[route], dice.randrange(4)):
        body |= extra
    return route, body
