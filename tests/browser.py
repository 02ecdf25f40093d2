"""Real Chromium. Any error in a page, or any request elsewhere, fails the test."""

import os
import shutil
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services import ADMIN, missing

STUCK_SECONDS = 240  # before pytest's own timeout, which would leave the driver running

expect.set_options(timeout=20_000)


@contextmanager
def killed_if_stuck(driver):
    """Playwright's timeouts run in its driver, so a call to a stuck one returns only once it is dead."""

    def kill():
        for process in (*driver.children(recursive=True), driver):
            with suppress(psutil.NoSuchProcess):
                print(f"killing {process.name()} {process.pid}, which is {process.status()}")
                process.kill()

    timer = threading.Timer(STUCK_SECONDS, kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@pytest.fixture
def browser(tmp_path_factory):
    """Each test has its own driver and Chromium, so that one which hangs fails only that test."""
    if (path := shutil.which("chromium")) is None:
        missing("Chromium is not installed; apt install chromium")
    home = str(tmp_path_factory.mktemp("chromium"))
    variables = os.environ | dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME"), home)
    others = set(psutil.Process().children())
    with sync_playwright() as playwright:
        (driver,) = set(psutil.Process().children()) - others
        with killed_if_stuck(driver):
            chromium = playwright.chromium.launch(executable_path=path, env=variables)
            yield chromium
            chromium.close()


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_context() as context:
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        opened.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        yield opened
    assert faults == []


def sign_in(page, server, token=ADMIN, where=""):
    page.goto(f"{server.url}/{where}")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def shows(page, *texts):
    """And it has loaded, has no user's markup, and fits the screen."""
    for words in texts:
        expect(page.locator("main")).to_contain_text(words)
    expect(page.locator("main")).not_to_contain_text("Loading")
    assert page.locator("main img").count() == 0
    widths = "[document.documentElement, ...document.querySelectorAll('.card')]"
    assert page.evaluate(f"{widths}.every((e) => e.scrollWidth <= e.clientWidth)"), page.url
