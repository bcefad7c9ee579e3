"""Many mixed requests, a tenth cancelled and a tenth malformed: no 500, no hang, flat memory.

It serves a language model with two adapters and a draft, then a reranker, then an image classifier,
and asks each on all of its routes.
"""

import asyncio
import json
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import soak_servers
from benchmarks.race import Options
from benchmarks.serving_process import running
from benchmarks.soak_requests import ENFORCING, OF_PICTURES, OF_TEXTS, RESPONSES, Json, Route
from benchmarks.tables import print_table
from zoo.decoding.drafts import LOOKUP
from zoo.serve.server import BaseServer

EXPECTED = {"whole 200", "cancelled", "malformed 400", "malformed 404"}
HANG_SECONDS = 300
# Memory is read after each stage. The first ones warm the allocators, and compile the plans that
# an embedding or a class gets only when a batch first has their shape.
STAGES, WARM_STAGES = 5, 2
MOST_GROWTH = 0.02

_LAST_EVENTS = ("response.completed", "response.incomplete")


def soak(options: Options) -> bool:
    name, draft = options.model or "tiny", options.draft or LOOKUP
    how = options.device, options.dtype
    with tempfile.TemporaryDirectory() as folder:
        language = partial(soak_servers.language_server, name, *how, options.quantize, draft)
        reranker, classifier = (
            partial(soak_servers.folder_server, save(Path(folder, save.__name__)), *how)
            for save in (soak_servers.reranker, soak_servers.image_classifier)
        )
        results = [
            _soak(f"{name} with adapters and --draft {draft}", language, OF_TEXTS, options),
            _soak("a reranker", reranker, OF_TEXTS, options),
            _soak("an image classifier", classifier, OF_PICTURES, options),
        ]
    return all(results)


def _soak(
    title: str, make: Callable[[], BaseServer], routes: Mapping[str, Route], options: Options
) -> bool:
    count, clients = options.requests or 2000, options.clients or 32
    outcomes, readings = Counter(), []
    with running(make) as (url, _):
        for stage in range(STAGES):
            numbers = range(count * stage // STAGES, count * (stage + 1) // STAGES)
            found, metrics = asyncio.run(run_mix(url, numbers, clients, routes))
            outcomes += found
            readings.append(metrics["process_resident_memory_bytes"] / 2**20)
    print(f"\n{title}: {count:,} requests from {clients} clients")
    kinds, paths = (sorted({key[side] for key in outcomes}) for side in (1, 0))
    rows = [[path, *(str(outcomes[path, kind]) for kind in kinds)] for path in paths]
    print_table(["route", *kinds], rows)
    if guessed := metrics.get("zoo_draft_tokens"):
        print(f"  {metrics['zoo_accepted_draft_tokens']:,.0f} of {guessed:,.0f} guesses were right")
    print(f"  the server's MiB after each stage: {', '.join(f'{x:,.1f}' for x in readings)}")
    is_flat = readings[-1] <= readings[WARM_STAGES - 1] * (1 + MOST_GROWTH)
    return EXPECTED.issuperset(kinds) and is_flat


async def run_mix(
    url: str, numbers: range, clients: int, routes: Mapping[str, Route]
) -> tuple[Counter[tuple[str, str]], dict[str, float]]:
    """Counts each route's outcomes, and gives the metrics once every page has come back."""
    outcomes, pending = Counter(), iter(numbers)

    async def client(session: aiohttp.ClientSession, cards: list[Json]) -> None:
        paths, names = [x for x in cards[0]["routes"] if x in routes], [x["id"] for x in cards]
        for number in pending:
            path = (dice := random.Random(number)).choice(paths)
            sending = _send(session, path, routes[path], names, number, dice)
            try:
                outcome = await asyncio.wait_for(sending, HANG_SECONDS)
            except (TimeoutError, aiohttp.ClientError) as error:
                outcome = type(error).__name__
            outcomes[path, outcome] += 1

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        async with session.get("/v1/models") as response:
            cards = (await response.json())["data"]
        await asyncio.gather(*(client(session, cards) for _ in range(clients)))
        async with asyncio.timeout(HANG_SECONDS):
            while True:
                async with session.get("/metrics") as response:
                    metrics = read_metrics(await response.text())
                has_pages = metrics.get("zoo_available_pages") == metrics.get("zoo_cache_pages")
                if has_pages and not metrics["zoo_active_requests"]:
                    return outcomes, metrics
                await asyncio.sleep(0.05)


def read_metrics(text: str) -> dict[str, float]:
    families = text_string_to_metric_families(text)
    return {each.name: each.value for x in families for each in x.samples if not each.labels}


async def _send(
    session: aiohttp.ClientSession,
    path: str,
    route: Route,
    names: list[str],
    number: int,
    dice: random.Random,
) -> str:
    body = route.body(dice) | {"model": dice.choice(names)}
    for extra in dice.sample(route.extras, min(dice.randrange(4), len(route.extras))):
        body |= extra
    if number % 10 == 0:
        return await _cancel(session, path, body, dice)
    if number % 10 == 1:
        faults, text = route.faults + [{"model": "absent"}] * (len(names) > 1), json.dumps(body)
        broken = [text[: dice.randrange(len(text))], "[" * 5000, b"\xff\xfe\xfd"]
        data = dice.choice([*broken, *(json.dumps(body | fault) for fault in faults)])
        async with session.post(path, data=data) as response:
            return f"malformed {response.status}"
    status, last = await _ask(session, path, route, body)
    if last and path == RESPONSES and dice.random() < 0.5:
        following = body | {"previous_response_id": last["id"]}
        status, last = await _ask(session, path, route, following)
    return f"{'whole' if last else 'broken'} {status}"


async def _ask(
    session: aiohttp.ClientSession, path: str, route: Route, body: Json
) -> tuple[int, Json | None]:
    """The status, and if the response is whole and the named model's, its last object."""
    usage = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
    async with session.post(path, json=body | usage) as response:
        text = await response.text()
    if usage and response.ok:
        data = [line[len("data: ") :] for line in text.split("\n") if line.startswith("data: ")]
        last = json.loads(data[-2] if data[-1] == "[DONE]" else data[-1])
        last = last["response"] if last.get("type") in _LAST_EVENTS else last
    else:
        last = json.loads(text)
    is_whole = last.get(route.ending) is not None
    is_own = last.get("model", body["model"]) == body["model"]
    return response.status, last if is_whole and is_own else None


async def _cancel(
    session: aiohttp.ClientSession, path: str, body: Json, dice: random.Random
) -> str:
    """Leaves after the first chunk, or else at a random moment."""
    if "max_tokens" in body:
        body |= {"max_tokens": 48, "ignore_eos": ENFORCING.isdisjoint(body)}
    try:
        async with asyncio.timeout(None if body.get("stream") else dice.uniform(0, 0.1)):
            response = await session.post(path, json=body)
            await response.content.readany()
    except TimeoutError:
        return "cancelled"
    response.close()
    return "cancelled" if response.ok else f"cancelled {response.status}"
