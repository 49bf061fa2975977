"""Opens a page in real Chromium."""

import contextlib
import os
import shutil

import pytest

_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextlib.contextmanager
def opened(path):
    """The page, and a list of every address that it has asked for."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api", reason="the oracles extra is not installed")
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in _QUIET)]
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags, chromium_sandbox=os.geteuid() != 0)
        # With the page's own policy switched off, nothing but escaping stands between a text and the browser.
        page, requests = browser.new_page(viewport={"width": 1200, "height": 900}, bypass_csp=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page, requests
