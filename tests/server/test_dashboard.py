"""The dashboard in real Chromium. Any error in the page, or any request elsewhere, fails a test."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from moorage import Node, Workload
from tests.services import ADMIN, eventually, missing

MARKUP = "<img src=x onerror=alert(1)>"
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


def picture(page):
    return page.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def test_a_node_is_found_drained_and_undrained_by_keyboard(serve, page):
    server = serve()
    for name in ("n1", "n2", "n10"):
        server.admin.put_node(Node(name, cpu=4, gpu=2, labels={"rack": name[:2]}, heartbeat=False))
    sign_in(page, server)
    expect(page.get_by_text("all ready")).to_be_visible()
    empty = picture(page)
    server.admin.confirm(
        server.admin.place(Workload("job", gpu=0.5, node="n10", time_limit="3h")).workload
    )
    eventually(lambda: picture(page) != empty)
    expect(page.get_by_label("Group by")).to_have_value("rack")
    page.locator("canvas").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".readout")).to_have_text("n10: ready, workloads 1, cpu 0%, gpu 25%")
    page.keyboard.press("Enter")

    verdict = page.locator(".verdict")
    expect(verdict).to_contain_text("It has no hold")
    page.get_by_label("Reason").press("Enter")
    expect(verdict).to_have_text("Not yet. It is draining; expected end: in 2h.")
    expect(page.get_by_label("Reason")).to_be_hidden()
    page.get_by_role("button", name="Undrain").focus()
    server.admin.release("job")
    expect(verdict).to_have_text("Yes. It is drained.")
    page.keyboard.press("Enter")  # the focus has outlived the refreshes
    eventually(lambda: not server.admin.node("n10").holds)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_server_is_said_and_drained_is_taken_back(serve, page, how):
    server = serve()
    server.admin.put_node(Node("a", heartbeat=False))
    server.admin.drain("a")
    sign_in(page, server, where="#/node/a")
    expect(page.locator(".verdict")).to_contain_text("Yes")
    server.process.send_signal(how)
    expect(page.locator("#lost")).to_contain_text("Lost the server")
    expect(page.locator(".verdict")).to_contain_text("Unknown")
    page.get_by_role("link", name="Fleet").click()
    expect(page.locator(".tiles")).to_contain_text("1 held")
    assert "drained" not in page.locator("main").inner_text()
    page.go_back()
    server.kill()
    server.launch()
    expect(page.locator(".verdict")).to_contain_text("Yes")
    expect(page.locator("#lost")).to_be_hidden()


def test_what_users_wrote_stays_text_on_every_page(serve, page):
    server, name = serve(), f"{MARKUP} #?%&+"
    admin = server.admin
    admin.put_node(Node(name, cpu=2, labels={"zone": MARKUP, "__proto__": "x"}, heartbeat=False))
    admin.confirm(admin.place(Workload(name, cpu=1, service=MARKUP, port=1)).workload)
    admin.place(Workload(MARKUP, cpu=9, wait=True))
    admin.drain(name, owner=MARKUP, reason=MARKUP)
    sign_in(page, server)
    page.get_by_role("link", name=name).first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page.get_by_text(f"zone={MARKUP}")).to_be_visible()
    page.get_by_role("button", name="Undrain").click()  # another's, and its question is dismissed
    assert admin.node(name).holds
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Undrain").click()
    eventually(lambda: not admin.node(name).holds)
    for link, says in (("Queue", "needs 9 cpu"), ("Services", "in flight"), ("Events", "lifted")):
        page.get_by_role("link", name=link, exact=True).click()
        expect(page.locator("main")).to_contain_text(says)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
    assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]


def test_the_funnel_shows_what_rules_out_each_node(serve, page):
    server = serve()
    for name, cpu in (("a", 2), ("b", 8), ("c", 8)):
        server.admin.put_node(Node(name, cpu=cpu, labels={"name": name}, heartbeat=False))
    sign_in(page, server, where="#/queue")
    page.get_by_label("selector").fill("name!=b")
    for cpu, says in (("4", "Yes, on c."), ("9", "No: needs 9 cpu"), ("lots", "cpu: ")):
        page.get_by_label("cpu").fill(cpu)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text(says)
        if cpu == "4":
            rows = page.get_by_role("status").locator("tbody tr").all_inner_texts()
            assert [row.split() for row in rows[1:3]] == [
                ["selector", "1", "2", "b"],
                ["insufficient_cpu", "1", "1", "a"],
            ]


def test_each_role_sees_and_may_do_only_its_own(serve, page):
    server = serve()
    admin = server.admin
    admin.put_node(Node("shared", cpu=1, heartbeat=False))
    admin.put_node(Node("acme.own", tenant="acme", heartbeat=False))
    for token, says in (
        ("wrong", "does not accept"),
        (admin.create_token("join").secret, "may not look"),
    ):
        sign_in(page, server, token)
        expect(page.get_by_role("alert").last).to_contain_text(says)

    sign_in(page, server, admin.create_token("tenant", tenant="acme").secret)
    expect(page.locator(".tiles strong").first).to_have_text("1")
    assert "shared" not in page.content()
    page.get_by_role("button", name="Sign out").click()

    reader = admin.create_token("read-only")
    page.goto(f"{server.url}/#token={reader.secret}")
    expect(page.locator(".tiles strong").first).to_have_text("2")
    assert reader.secret not in page.url
    admin.remove_node("acme.own")
    expect(page.locator(".tiles strong").first).to_have_text("1")
    page.goto(f"{server.url}/#/node/shared")
    expect(page.locator(".verdict")).to_contain_text("no hold")
    assert page.get_by_role("button", name="Drain").count() == 0
    admin.revoke_token(reader.id)
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_nodes_page_shows_faults_and_orphans(serve, page):
    server = serve()
    server.admin.put_node(Node("a", agent="runs"))
    handle = f"moorage-{server.admin.place(Workload('w')).id}"
    server.admin.heartbeat("a", workloads=[handle, "stray"], faults={handle: "stop exited with 1"})
    sign_in(page, server, where="#/node/a")
    for words in ("stop exited with 1", "stray"):
        expect(page.locator("main")).to_contain_text(words)


def test_slurm_is_counted(serve, new_slurm, page):
    sign_in(page, serve(slurm="scontrol"))
    expect(page.locator(".tiles")).to_contain_text("6 idle")


def test_the_live_demo_drains_a_node_under_traffic_and_cleans_up(page, tmp_path):
    command = [sys.executable, "-m", "moorage", "demo", "--live", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as demo:
        try:
            addresses = json.loads(demo.stdout.readline())
            children = psutil.Process(demo.pid).children()
            page.goto(addresses["dashboard"])
            expect(page.get_by_text("yes, drained")).to_be_visible()
            answer = httpx.post(f"{addresses['gateway']}/v1/completions", json={}, trust_env=False)
            assert answer.text.endswith("[DONE]\n\n")
        finally:
            demo.send_signal(signal.SIGINT)
        said = demo.stderr.read()
    assert (demo.returncode, "simulated" in said, "Traceback" in said) == (0, True, False)
    assert "may be switched off (requests: " in said
    assert said.count(" 0 failed") == said.count("failed")
    assert ([each.is_running() for each in children], list(tmp_path.iterdir())) == ([False] * 2, [])
