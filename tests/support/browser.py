"""Headless Chromium, which may reach nothing but loopback."""

import re
import shutil
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import Error, expect, sync_playwright

from support.tools import missing

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Playwright's routes would do the same, but they switch the browser's caches off.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-proxy-server",
    # The first two would load for every window. The rest are from Playwright's own list, which
    # this one replaces.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,"
    "DestroyProfileOnBrowserClose,HttpsUpgrades,MediaRouter,OptimizationHints,PaintHolding",
]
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
    # Without a GPU, an animation would take a core.
    options |= {"viewport": {"width": width, "height": height}, "reduced_motion": "reduce"}
    with browser.new_context(**options) as context:
        context.set_default_timeout(_PATIENCE_MS)
        crashes = []
        context.on("weberror", lambda error: crashes.append(error.error.stack))
        page = context.new_page()
        page.goto(url)
        expect(button(page, "Quantize")).to_be_visible()
        yield page
        assert crashes == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    """The control on the open tab whose label starts so."""
    return page.get_by_label(re.compile(rf"^\s*{re.escape(label)}")).locator("visible=true").first


def shown(page, selector):
    return page.locator(selector).locator("visible=true").first


def option(page, label):
    """The radio button whose label starts so."""
    name = re.compile(rf"^{re.escape(label)}\b")
    return page.get_by_role("radio", name=name).locator("visible=true").first


def beside(page, label):
    """The message that stands in the same box as a control."""
    box = field(page, label).locator("xpath=ancestor-or-self::*[starts-with(@id, 'control-')][1]")
    return box.locator(".problem")


def planned(page):
    """The plan, once it is that of the form as it stands."""
    return shown(page, ".block.plan[aria-busy=false]")


def unfold(page, title):
    page.get_by_role("button", name=title).locator("visible=true").click()


def press(page, token):
    expect(field(page, "Model")).not_to_have_value("")
    field(page, "Hugging Face token").fill(token)
    button(page, "Quantize").click()


def reopen(page, url):
    """Close the tab, and open another in the same browser."""
    page.close()
    (page := page.context.new_page()).goto(url)
    return page


def serious_faults(page):
    found = Axe().run(page).response["violations"]
    return [
        f"{fault['id']}: {node['html'][:200]}"
        for fault in found
        for node in fault["nodes"]
        if fault["impact"] in ("serious", "critical")
    ]
