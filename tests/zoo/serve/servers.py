"""A tiny model with a tokenizer like Llama 3's, and servers of it on threads of this process."""

import asyncio
import copy
import json
import ssl
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import openai
import tokenizers
import torch

from benchmarks.serving_soak import read_metrics
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from zoo.decoding.capacity import Capacity
from zoo.models import GPT2Config
from zoo.serve.server import BaseServer, bind
from zoo.tokenizer import Tokenizer

SPECIALS = ["<|begin_of_text|>", "<|header|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]
START, HEADER, END_OF_TURN, END_OF_MESSAGE, PYTHON_TAG = range(257, 262)
CONTEXT = 1024
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|header|>tools\n{{ tools | tojson }}<|eot_id|>{% endif %}"
    "{% for message in messages %}<|header|>{{ message.role }}\n"
    "{% if 'tool_calls' in message %}{% set call = message.tool_calls[0].function %}"
    '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
    "{% else %}{{ message.content }}{% endif %}<|eot_id|>{% endfor %}<|header|>assistant:"
)
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Reading the system's takes long.
PATIENCE = 300  # seconds, after which a test fails and does not hang


def save(folder):
    """Returns transformers' model. It seldom ends a text by itself."""
    config = references.llama_config(
        vocab_size=262, max_position_embeddings=CONTEXT, num_hidden_layers=1, head_dim=16
    )
    config.tie_word_embeddings = False
    model = references.save(config, folder)
    with torch.no_grad():
        model.get_output_embeddings().weight[256:] = 0
    model.save_pretrained(folder)
    backend = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition)
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{SPECIALS[0]} $A", special_tokens=[(SPECIALS[0], START)]
    )
    ends = [END_OF_TURN, END_OF_MESSAGE, 256]
    Tokenizer(backend.to_str(), {"eos_token": "<|eot_id|>"}, ends, TEMPLATE).save(folder)
    return model


class Actor:
    """Stands in for a runner, to say what no random model would. It repeats its `lines`.

    A step waits while `gate` is closed.
    """

    capacity = Capacity(CONTEXT, pages=256, slots=2)
    model = SimpleNamespace(config=GPT2Config())
    runs_ahead, recent = False, None

    def __init__(self):
        self.lines, self.gate, self._said = [65], threading.Event(), {}
        self.gate.set()

    def says(self, text, *tokens):
        self.lines = [*text.encode(), *(tokens or [END_OF_TURN])]

    def chunk_size(self, remaining, room):
        return remaining

    def prefill(self, chunks):
        pass

    def decode(self, rows):
        assert self.gate.wait(PATIENCE)

    def choose(self, step, choosers):
        for chooser in choosers:
            self._said[chooser] = self._said.get(chooser, -1) + 1
        return np.array([self.lines[self._said[each] % len(self.lines)] for each in choosers])


class Site:
    """A running server, as its clients see it."""

    def __init__(self, url):
        self.url, self.authority = url, url.removeprefix("http://")
        transport = openai.DefaultHttpxClient(verify=_NO_AUTHORITIES)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=transport
        )

    def chat(self, messages=HELLO, **options):
        options = {"model": "gpt-4o", "max_tokens": 12, "temperature": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def say(self, messages=HELLO, **options):
        return self.chat(messages, **options).choices[0].message.content

    def pieces(self, messages=HELLO, **options):
        chunks = self.chat(messages, stream=True, **options)
        return [piece for chunk in chunks if (piece := chunk.choices[0].delta.content)]

    def complete(self, prompt, **options):
        options = {"model": "any", "temperature": 0} | options
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(prompt=prompt, **options)

    def open(self, path, body=None, method=None, **headers):
        """Sends a request, and leaves its connection to the caller."""
        connection = HTTPConnection(self.authority, timeout=PATIENCE)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        return connection

    def fetch(self, *arguments, **headers):
        return finish(self.open(*arguments, **headers))

    def metrics(self):
        return read_metrics(self.fetch("/metrics").text)

    def wait_for(self, **wanted):
        deadline = time.monotonic() + PATIENCE
        while not all((found := self.metrics())[f"zoo_{k}"] == v for k, v in wanted.items()):
            assert time.monotonic() < deadline, found
            time.sleep(0.01)


def finish(connection):
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def error_of(response, status=400):
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def with_template(server, template):
    """Its tokenizer, which notes in `prompts` each chat that it encodes."""
    tokenizer = copy.copy(server.served.tokenizer)
    tokenizer.chat_template, tokenizer.prompts = template, []

    def record(*arguments, **variables):
        tokens = Tokenizer.encode_chat(tokenizer, *arguments, **variables)
        tokenizer.prompts.append(tokenizer.decode(tokens))
        return tokens

    tokenizer.encode_chat = record
    return tokenizer


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def of_command(monkeypatch, *arguments):
    """The server that `zoo serve` would run."""
    made = []
    monkeypatch.setattr(BaseServer, "run", lambda server, listener: made.append(server))
    outcome = invoke("serve", *arguments, "--port=0", "--device=cpu")
    assert outcome.code == 0, outcome.err
    return made[0]


def running(server, runner=None, tokenizer=None, defaults=None, context=None, **settings):
    """A copy of the server, with changes, which compiles nothing more. Only an actor can take a
    longer `context`."""
    server = copy.copy(server)
    server.runner, server.settings = runner or server.runner, replace(server.settings, **settings)
    tokenizer, defaults = tokenizer or server.served.tokenizer, defaults or server.served.defaults
    server.served = replace(server.served, tokenizer=tokenizer, defaults=defaults)
    if context:
        runner.capacity = replace(runner.capacity, context=context, pages=context // 8)
        server.served = replace(server.served, context=context)
    return listening(server)


@contextmanager
def listening(server):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE)

    with bind("127.0.0.1", 0) as listener:
        serving = server.listening(listener)
        site = Site(run(serving.__aenter__()))
        try:
            yield site
        finally:
            run(serving.__aexit__(None, None, None))
            site.client.close()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
