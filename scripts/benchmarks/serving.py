"""Tokens per second and time to first token over HTTP, for one client and for many."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import aiohttp

from benchmarks.race import Options
from benchmarks.serving_process import running_server
from benchmarks.tables import duration, print_table
from zoo.serve.server import CPU_SLOTS, GPU_SLOTS, Settings

PROMPT_TOKENS, NEW_TOKENS = 32, 128


@dataclass(frozen=True)
class Timing:
    first_token: float  # seconds
    tokens: int


def serve(options: Options) -> bool:
    name = options.model or ("8b" if options.on_gpu else "135m")
    many = options.clients or (GPU_SLOTS if options.on_gpu else CPU_SLOTS)
    rates, timings = {1: [], many: []}, {1: [], many: []}
    how = options.device, options.dtype, options.quantize
    with running_server(name, *how, Settings(slots=many)) as url:
        asyncio.run(_burst(url, 1, tokens=2))
        for _ in range(options.rounds):
            for clients in rates:
                seconds, found = asyncio.run(_burst(url, clients, NEW_TOKENS))
                rates[clients].append(sum(each.tokens for each in found) / seconds)
                timings[clients] += found
    rows = [
        [
            str(clients),
            f"{statistics.median(rates[clients]):,.1f}",
            f"{statistics.median(rates[clients]) / statistics.median(rates[1]):.2f}x",
            duration(statistics.median(each.first_token for each in timings[clients])),
            duration(max(each.first_token for each in timings[clients])),
        ]
        for clients in rates
    ]
    print(f"\n{name}: streams of {NEW_TOKENS} sampled tokens after {PROMPT_TOKENS} new ones")
    print_table(["clients", "tokens a second", "over one client", "first token", "worst"], rows)
    return all(each.tokens == NEW_TOKENS for found in timings.values() for each in found)


async def _burst(url: str, clients: int, tokens: int) -> tuple[float, list[Timing]]:
    """All clients ask at once. The time includes reading their prompts."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        timings = await asyncio.gather(*(_ask(session, tokens) for _ in range(clients)))
        return time.perf_counter() - start, timings


async def _ask(session: aiohttp.ClientSession, tokens: int) -> Timing:
    body = {
        "prompt": random.choices(range(256), k=PROMPT_TOKENS),
        "max_tokens": tokens,
        "temperature": 0.8,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start = time.perf_counter()
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        await response.content.readline()
        first_token = time.perf_counter() - start
        last = (await response.content.read()).split(b"data: ")[-2]
    return Timing(first_token, json.loads(last)["usage"]["completion_tokens"])
