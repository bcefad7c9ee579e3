"""Tokens per second and time to first token over HTTP, for one client and for many."""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import aiohttp

from benchmarks.occupancy import Report
from benchmarks.race import Options
from benchmarks.serving_process import Running, running_llama, running_server
from benchmarks.tables import duration, print_table
from zoo.base.errors import ZooError
from zoo.decoding.sizing import Wishes
from zoo.serve.server import Settings

PROMPT_TOKENS, NEW_TOKENS = 32, 128
CPU_CLIENTS, GPU_CLIENTS = 8, 256
_ASCII = range(33, 91)  # in a byte-level vocabulary. llama.cpp fails on a reply of broken bytes.


@dataclass(frozen=True)
class Timing:
    first_token: float  # seconds
    between: float  # later tokens, on average
    tokens: int


def serve(options: Options) -> bool:
    name = options.model or ("8b" if options.on_gpu else "135m")
    many = options.clients or (GPU_CLIENTS if options.on_gpu else CPU_CLIENTS)
    prompt, new = options.prompt_tokens or PROMPT_TOKENS, options.new_tokens or NEW_TOKENS
    settings = Settings(wishes=Wishes(cache_dtype=options.kv_cache_dtype), queue=many)
    if options.llama_server and not name.lower().endswith(".gguf"):
        raise ZooError("--llama-server needs --model to be a GGUF file, which both then run.")
    rates, timings, loads = defaultdict(list), defaultdict(list), sorted({1, many})
    with ExitStack() as stack:
        how = options.device, options.dtype, options.quantize
        urls = {"zoo": (server := stack.enter_context(running_server(name, *how, settings))).url}
        if options.llama_server:
            peer = running_llama(
                options.llama_server, name, many, 2 * (prompt + new), options.on_gpu
            )
            urls["llama.cpp"] = stack.enter_context(peer)
        for url in urls.values():
            asyncio.run(burst(url, 1, prompt, 2))
        for _, clients, side in itertools.product(range(options.rounds), loads, urls):
            seconds, found = asyncio.run(burst(urls[side], clients, prompt, new))
            rates[side, clients].append(sum(each.tokens for each in found) / seconds)
            timings[side, clients] += found
        if options.kernels and options.device.startswith("cuda"):
            for clients in loads:
                _explain(server, clients, prompt, new, options.kernels)
    medians = {key: statistics.median(each) for key, each in rates.items()}
    rows = [
        [
            f"{clients}, {side}",
            f"{medians[side, clients]:,.1f}",
            f"{statistics.median(1 / each.between for each in found):,.1f}",
            f"{medians[side, clients] / medians[side, 1]:.2f}x",
            f"{medians['zoo', clients] / medians[side, clients]:.2f}x",
            duration(statistics.median(each.first_token for each in found)),
            duration(max(each.first_token for each in found)),
        ]
        for (side, clients), found in timings.items()
    ]
    print(f"\n{name}: streams of {new} sampled tokens after {prompt} new ones")
    header = "clients", "tokens a second", "of one, once begun", "over one client", "ours over it"
    print_table([*header, "first token", "worst"], rows)
    return all(each.tokens == new for found in timings.values() for each in found)


def _explain(server: Running, clients: int, prompt: int, new: int, count: int) -> None:
    """Two more rounds: one that times the plans, and one their kernels."""
    print(f"\nWith {clients} at once:")
    for samples, show in ((False, Report.print_plans), (True, Report.print_kernels)):
        server.watch("start", samples)
        asyncio.run(burst(server.url, clients, prompt, new))
        show(server.watch("report"), count)


async def burst(url: str, clients: int, prompt: int, tokens: int) -> tuple[float, list[Timing]]:
    """All clients ask at once. The time includes reading their prompts."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        prompts = [random.choices(_ASCII, k=prompt) for _ in range(clients)]
        start = time.perf_counter()
        timings = await asyncio.gather(*(_ask(session, each, tokens) for each in prompts))
        return time.perf_counter() - start, timings


async def _ask(session: aiohttp.ClientSession, prompt: list[int], tokens: int) -> Timing:
    body = {
        "prompt": prompt,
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
    between = (time.perf_counter() - start - first_token) / max(tokens - 1, 1)
    return Timing(first_token, between, json.loads(last)["usage"]["completion_tokens"])
