"""A real Chromium, driven by Playwright. `.ci/run` installs one; $CHROMIUM names any other."""

import os
import shutil
from contextlib import contextmanager

import pytest

_NAMES = "chromium", "chromium-browser", "google-chrome"
_PATIENCE_MS = 60_000
SOFTWARE_WEBGPU = "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"


@contextmanager
def chromium(flags=("--disable-gpu",)):
    playwright = pytest.importorskip("playwright.sync_api")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("Chromium is not installed")
    playwright.expect.set_options(timeout=_PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=[*flags, "--disable-quic"])
        yield browser
        browser.close()


@contextmanager
def watched_page(browser):
    """Fails if a script throws, breaks the content policy, opens a dialog or asks a second server for anything."""
    context = browser.new_context(
        viewport={"width": 1280, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(_PATIENCE_MS)
    page, faults, servers = context.new_page(), [], set()

    def note_error(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):  # outages and refusals
            faults.append(message.text)

    page.on("console", note_error)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: servers.add(request.url.split("/")[2]))
    yield page
    context.close()
    assert faults == []
    assert len(servers) == 1


def expect(subject):
    from playwright.sync_api import expect

    return expect(subject)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def assert_looks_right(page, name):
    """In light, dark and narrow views. With $SCREENSHOTS, that folder gets a picture of each."""
    brightness = {}
    for view, scheme, width in (("dark", "dark", 1280), ("narrow", "light", 360), ("light", "light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, f"{name} overflows the {view} view"
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness[view] = int(colour.removeprefix("rgb(").split(",")[0])
        if folder := os.environ.get("SCREENSHOTS"):
            page.wait_for_timeout(700)  # for plots and bars to settle
            page.screenshot(path=f"{folder}/{name}-{view}.png", full_page=True)
    assert brightness["dark"] < 64 < 192 < brightness["light"]
