"""Headless Chromium, which may reach nothing but loopback."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import Error, expect, sync_playwright

from support.tools import missing

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_ELSEWHERE = re.compile(r"^https?://(?!127\.0\.0\.1[:/]|localhost[:/])")
_PATIENCE_MS = 120_000


@contextmanager
def chromium():
    """The system's, or else the one that `playwright install chromium` fetched."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        except Error:
            missing(
                "Chromium",
                "Put chromium on the path, or run "
                "`.venv/bin/playwright install --with-deps --only-shell chromium`.",
            )
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visit(browser, url, width=1280, height=900, **options):
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        context.set_default_timeout(_PATIENCE_MS)
        context.route(_ELSEWHERE, lambda route: route.abort())
        page = context.new_page()
        page.goto(url)
        expect(button(page, "Quantize")).to_be_visible()
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    """The control on the open tab whose label starts so."""
    return page.get_by_label(re.compile(rf"^\s*{re.escape(label)}")).locator("visible=true").first


def shown(page, selector):
    return page.locator(selector).locator("visible=true").first


def choose_type(page, name):
    field(page, "Quant type").click()
    page.get_by_role("option", name=re.compile(f"^{name}:")).click()
