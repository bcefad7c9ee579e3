"""The chat page, in Chromium."""

import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.zoo.serve import servers
from zoo.serve.guards import Access

MARKUP = '<img src=x onerror="document.title=1"><b>猫</b>'


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("install Chromium to test the chat page")
    expect.set_options(timeout=servers.PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, timeout=0)
        page = browser.new_page()
        page.set_default_timeout(servers.PATIENCE * 1000)
        yield page
        browser.close()


def test_a_conversation(page, server, actor):
    def send(text):
        page.get_by_label("Message", exact=True).fill(text)
        page.keyboard.press("Enter")

    def pause_before_the_end(step, choosers):
        tokens = choose(step, choosers)
        assert tokens.tolist() != [servers.END_OF_TURN] or may_end.wait(servers.PATIENCE)
        return tokens

    requests, faults, choose, may_end = [], [], actor.choose, threading.Event()
    page.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: faults.append(error))
    actor.says(MARKUP)
    actor.choose = pause_before_the_end
    with servers.running(server, actor, access=Access(["secret"])) as site:
        page.goto(site.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        send(MARKUP)
        expect(page.locator(".text")).to_have_text([MARKUP, MARKUP])  # before the reply has ended
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        may_end.set()

        send("Again")
        speed = re.compile(rf"^{len(actor.lines)} tokens · \d+\.\d tokens/s")
        expect(page.locator(".speed").last).to_have_text(speed)
        sent = [message["content"] for message in requests[-1].post_data_json["messages"]]
        assert sent == [MARKUP, MARKUP, "Again"]
        assert (page.title(), page.locator("#log img, #log b").count()) == ("tiny", 0)

        page.get_by_role("button", name="New chat").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        send("x" * 2000)
        expect(page.get_by_role("alert")).to_contain_text("maximum context length")
        expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 2000)
        assert page.locator("article").count() == 0
    assert all(request.url.startswith(site.url) for request in requests)
    assert not faults
