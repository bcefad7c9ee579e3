"""The chat page, in Chromium and in Firefox, behind a proxy that serves it under a path."""

import copy
import random
import re
import shutil
import textwrap
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.zoo.serve import servers
from zoo.serve.guards import Access

MARKUP = '<img src=x onerror="document.title=1"><b>猫</b>'
PATH = "/tools/zoo"
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
QUIET = {  # Firefox calls home for these.
    **dict.fromkeys(("network.captive-portal-service.enabled", "app.update.enabled"), False),
    **dict.fromkeys(("network.connectivity-service.enabled", "toolkit.telemetry.enabled"), False),
    **{"network.dns.disabled": True, "services.settings.server": "data:,"},
}
slow = pytest.mark.exhaustive


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=slow)])
def browser(request):
    if not (program := next(filter(None, map(shutil.which, PROGRAMS[request.param])), None)):
        pytest.skip(f"install {request.param} to test the chat page in it")
    expect.set_options(timeout=servers.PATIENCE * 1000)
    # Playwright drives a stock Firefox by WebDriver BiDi.
    own = {"channel": "moz-firefox", "firefox_user_prefs": QUIET} if "fox" in program else {}
    with sync_playwright() as playwright:
        browser = getattr(playwright, request.param).launch(
            executable_path=program, timeout=0, **own
        )
        yield browser
        browser.close()


@contextmanager
def proxy(upstream):
    """As nginx by default, it sends the server's own Host, and an error page if that is down."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(PATH):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {key: value for key, value in self.headers.items() if key != "Host"}
            connection = HTTPConnection(upstream.authority)
            try:
                connection.request(self.command, self.path.removeprefix(PATH) or "/", body, headers)
                response = connection.getresponse()
            except OSError:
                return self.send_error(502)
            self.send_response(response.status)
            for key, value in response.getheaders():
                if key != "Transfer-Encoding":
                    self.send_header(key, value)
            self.end_headers()
            with response:
                while part := response.read1():
                    self.wfile.write(part)

        do_GET = do_POST = relay
        log_message = staticmethod(lambda *_: None)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # The page may leave in the middle of a stream.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{PATH}"
        server.shutdown()


class Visit:
    """The page as its user sees it. The actor's replies wait before their end while `may_end` is
    clear, and `prompts` has what the model was given."""

    def __init__(self, browser, server, actor, stack):
        self.page, self._stack = stack.enter_context(browser.new_context()).new_page(), stack
        self.page.set_default_timeout(servers.PATIENCE * 1000)
        self._server, self._actor, choose = server, actor, actor.choose
        self.may_end, self.faults, self.urls = threading.Event(), [], []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.may_end.set()

        def wait_before_the_end(*arguments):
            tokens = choose(*arguments)
            assert servers.END_OF_TURN not in tokens or self.may_end.wait(servers.PATIENCE)
            return tokens

        actor.choose = wait_before_the_end
        self.message = self.page.get_by_label("Message", exact=True)
        self.alert, self.answer = (
            self.page.get_by_role("alert"),
            self.page.locator(".assistant").last,
        )

    def open(self, proxied=True, adapters=(), **settings):
        tokenizer = servers.with_template(self._server, servers.TEMPLATE)
        self.prompts, self.serving = tokenizer.prompts, self._stack.enter_context(ExitStack())
        base = replace(self._server.served, tokenizer=tokenizer)
        self._server = server = copy.copy(self._server)
        server.adapted = [replace(base, name=x, adapter=n) for n, x in enumerate(adapters, 1)]
        site = self.serving.enter_context(
            servers.running(server, self._actor, tokenizer, **settings)
        )
        self.serving.callback(self._actor.gate.set)
        self.serving.callback(self.may_end.set)
        self.url = self._stack.enter_context(proxy(site)) if proxied else site.url
        self.page.goto(self.url, wait_until="commit")
        expect(self.message).to_have_attribute("placeholder", re.compile("Enter"))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        if not (field := self.page.get_by_label(label)).is_visible():
            self.page.get_by_text("Settings", exact=True).click()
        return field

    def send(self, text, wait=True):
        self.message.fill(text)
        self.message.press("Enter")
        if wait:
            expect(self.button("Send")).to_be_visible()

    def shows(self, *texts):
        expect(self.page.locator("article > .text")).to_have_text(list(texts))


@pytest.fixture
def visit(browser, server, actor):
    actor.says("Hi.")
    with ExitStack() as stack:
        yield (visit := Visit(browser, server, actor, stack))
    assert not visit.faults
    assert all(url.startswith((visit.url.removesuffix(PATH), "data:")) for url in visit.urls)


def test_a_conversation(visit, actor):
    actor.says(f"<think>Hm.</think>{MARKUP}")
    visit.open(access=Access(["secret"]))
    expect(visit.alert).to_contain_text("needs its API key")
    for wrong in ("guess", "猫"):
        visit.field("API key").fill(wrong)
        visit.send(MARKUP)
        expect(visit.alert).to_contain_text("key is wrong")
    visit.field("API key").fill("secret")
    visit.may_end.clear()
    visit.send(MARKUP, wait=False)
    visit.shows(MARKUP, MARKUP)  # before the reply has ended
    expect(visit.page.get_by_text("Hm.")).to_be_hidden()
    visit.page.get_by_text("Reasoning").click()
    visit.button("Stop").click()
    expect(visit.answer).to_contain_text("Stopped")
    expect(visit.page.get_by_text("Hm.")).to_be_visible()
    visit.may_end.set()
    visit.send("Again")
    speed = re.compile(rf"^{len(actor.lines)} tokens · \d+\.\d tokens/s")
    expect(visit.answer.locator(".speed")).to_have_text(speed)
    assert visit.prompts[-1].count(MARKUP) == 2 and "Hm." not in visit.prompts[-1]
    expect(visit.page.get_by_role("heading", name="tiny")).to_be_visible()
    assert (visit.page.title(), visit.page.locator("#log img, #log b").count()) == ("tiny", 0)


@slow
def test_a_reload_and_a_new_chat_lose_nothing(visit):
    visit.open(adapters=["sql"], access=Access(["secret"]))
    expect(visit.alert).to_contain_text("needs its API key")
    fields = {"API key": "secret", "System message": "One.\nTwo.", "Temperature": "0.25"}
    for label, value in fields.items():
        visit.field(label).fill(value)
    visit.page.get_by_label("Model", exact=True).select_option("sql")
    visit.send("First")
    assert "One.\nTwo." in visit.prompts[-1]
    visit.may_end.clear()
    visit.send("Second", wait=False)
    visit.shows("First", "Hi.", "Second", "Hi.")
    visit.message.fill("A draft")
    visit.page.reload()
    visit.may_end.set()
    visit.shows("First", "Hi.", "Second", "Hi.")
    expect(visit.answer).to_contain_text("Stopped · sql")
    for label, value in (fields | {"Model": "sql", "Message": "A draft"}).items():
        expect(visit.page.get_by_label(re.compile(f"^{label}"))).to_have_value(value)
    assert "secret" not in visit.page.evaluate("JSON.stringify(localStorage)")
    visit.button("New chat").dblclick()
    visit.shows()
    visit.page.reload()
    visit.button("Undo").click()
    visit.shows("First", "Hi.", "Second", "Hi.")


@slow
def test_markdown(visit, actor):
    code = "if a < b:\n\n    print('**<b>**')"
    actor.says(
        f"# Title\nA **bold *and* plain** `x<y`, 2*3*4, a_b_c and [a link](http://127.0.0.1/a_(b)).\n"
        f"1. One\n   - inner\n\n   ```py\n{textwrap.indent(code, '   ')}\n   ```\n2. Two\n\n"
        "> quoted\n\n| a | b |\n|---|--:|\n| 1 | `c` |\n\n[bad](javascript:alert(1)) "
        "![picture](http://127.0.0.1:9/p.png) <script>alert(1)</script>"
    )
    visit.open()
    visit.send("Code, please")
    for selector, texts in {
        "h2": ["Title"],
        "strong": ["bold and plain"],
        "em": ["and"],
        "p > code": ["x<y"],
        "ol > li > ul > li": ["inner"],
        "ol > li > p": ["One", "Two"],
        "blockquote": ["quoted"],
        "td": ["1", "c"],
        "a": ["a link", "picture"],
        "img, script": [],
    }.items():
        assert visit.answer.locator(selector).all_text_contents() == texts, selector
    expect(visit.answer).to_contain_text("2*3*4, a_b_c")
    visit.button("Copy").click()
    expect(visit.button("Copied")).to_be_visible()
    visit.message.press("ControlOrMeta+v")
    expect(visit.message).to_have_value(code)


def test_any_markup_ends_and_keeps_its_words(visit):
    marks = ["*", "**", "***", "_", "~~", "`", "[", "](http://a)", "> ", "- ", "\n", " ", "W", "W"]
    dice = random.Random(0)
    texts = ["".join(dice.choices(marks, k=16)) for _ in range(500)]
    texts += [x * 2000 for x in (">", "- ", "*W ", "[", "`W`` ", "**_", " ")]
    visit.open()
    show = """async ([address, texts]) => {
        const { markdown } = await import(address);
        return texts.map((text) => markdown(text).map((node) => node.textContent).join(""));
    }"""
    shown = visit.page.evaluate(show, [f"{visit.url}/markdown.js", texts])
    assert [text.count("W") for text in shown] == [text.count("W") for text in texts]


@slow
@pytest.mark.parametrize("proxied", [False, True])
def test_a_server_that_is_gone(visit, proxied):
    visit.open(proxied)
    visit.send("First")
    visit.serving.close()
    visit.send("Second")
    expect(visit.alert).to_contain_text(re.compile("Cannot reach the server.*zoo serve"))
    expect(visit.message).to_have_value("Second")
    visit.shows("First", "Hi.")


@slow
def test_stopping_and_typing_meanwhile(visit, actor):
    visit.open()
    actor.gate.clear()
    visit.message.fill("First")
    visit.button("Send").dblclick()
    visit.message.fill("More")
    visit.button("Stop").click()
    visit.shows("First", "")
    expect(visit.answer).to_contain_text("Stopped")
    expect(visit.message).to_have_value("More")
    visit.button("Try again").click()
    visit.field("System message").press_sequentially("Be ")
    actor.gate.set()
    expect(visit.button("Send")).to_be_visible()
    visit.page.keyboard.type("brief.")
    expect(visit.field("System message")).to_have_value("Be brief.")
    visit.shows("First", "Hi.")


@slow
def test_a_full_context_and_bad_settings(visit, actor):
    visit.open()
    actor.lines = [65]
    visit.send("First")
    expect(visit.answer).to_contain_text("context is full")
    visit.field("Most tokens").fill("99999")
    actor.says("Hi.")
    visit.send("ok")
    expect(visit.answer.locator(".text")).to_have_text("Hi.")
    expect(visit.page.get_by_text("no longer sees")).to_be_visible()
    for label, value, text, words in [
        ("Most tokens", "0", "ok", "Most tokens must be"),
        ("Temperature", "3", "ok", "Temperature must be"),
        ("Temperature", "", "x" * 2000, "Shorten it"),
    ]:
        visit.field(label).clear()  # Firefox's driver would add to a number.
        visit.field(label).fill(value)
        visit.send(text)
        expect(visit.alert).to_contain_text(words)
        expect(visit.message).to_have_value(text)
        visit.field(label).fill("")
    expect(visit.page.locator("article")).to_have_count(4)


@slow
@pytest.mark.parametrize("size", [(667, 320), (568, 280), (320, 568)])
def test_the_settings_leave_room_on_a_phone(visit, size):
    visit.page.set_viewport_size({"width": size[0], "height": size[1]})
    visit.open(adapters=["an-adapter-with-a-long-name"])
    visit.field("API key").fill("reachable")
    visit.send("First")
    log, panel = (visit.page.locator(each).bounding_box() for each in ("#log", "#panel"))
    assert log["height"] >= 150 and log["width"] >= 280
    assert log["x"] + log["width"] <= panel["x"] or log["y"] >= panel["y"] + panel["height"]
    assert visit.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
