"""The dashboard's conversation outlives a reload, but not the key."""

import json
import re

from support.browser import chromium, expect, region, watched_page
from support.processes import eventually, free_address

KEY = "a-key-that-is-long-enough-to-be-taken"


def test_a_reload_keeps_the_conversation_and_forgetting_the_key_drops_it(processes, tiny_model):
    sent = []

    def say(text):
        page.get_by_label("Message", exact=True).fill(text)
        page.keyboard.press("Enter")

    def steer(route):
        """The second request gets no answer."""
        sent.append(route.request.post_data_json)
        if len(sent) != 2:
            route.continue_(post_data=json.dumps(sent[-1] | {"grammar": 'root ::= "Hello."'}))

    def sign_in():
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")

    with chromium() as browser, watched_page(browser) as page:
        processes.coordinator(tiny_model, "--http", free_address(), "--api-key", KEY)
        processes.worker("a")
        url = eventually(lambda: re.search(r"The dashboard is at (\S+)", processes.log("coordinator")))[1]
        page.route("**/chat/completions", steer)
        page.goto(url)
        sign_in()
        chat = region(page, "Chat")
        expect(page.get_by_role("article", name="a", exact=True)).to_contain_text("serving")
        chat.get_by_text("Settings").click()
        chat.get_by_label("System message").fill("Be brief.")
        say("one")
        expect(chat.locator(".summary")).to_contain_text("tokens")
        with page.expect_request("**/chat/completions"):
            say("two")
        chat.get_by_label("Message", exact=True).fill("half typ")

        page.reload()
        expect(chat.locator(".prompt, .answer")).to_have_text(["one", "Hello.", "two"])
        expect(chat.get_by_label("Message", exact=True)).to_have_value("half typ")
        chat.get_by_role("button", name="Try again").click()
        expect(chat.locator(".summary")).to_have_count(2)
        assert [message["content"] for message in sent[-1]["messages"]] == ["Be brief.", "one", "Hello.", "two"]

        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        page.reload()
        sign_in()
        expect(chat.locator(".welcome")).to_be_visible()
