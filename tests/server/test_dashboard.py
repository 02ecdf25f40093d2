"""The dashboard in real Chromium."""

import json
import os
import signal
import subprocess
import sys
from urllib.parse import quote

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from moorage import Deployment, Gang, Node, Traffic, Workload
from tests.browser import shows, sign_in
from tests.services import eventually

MARKUP = "<img src=x onerror=alert(1)>"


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
    expect(page.get_by_role("status")).to_be_focused()
    expect(verdict).to_have_text("Not yet. It is draining; expected end: in 3h.")
    expect(page.get_by_label("Reason")).to_be_hidden()
    page.get_by_role("button", name="Undrain").focus()
    server.admin.release("job")
    expect(verdict).to_have_text("Yes. It is drained.")
    page.keyboard.press("Enter")  # the focus has outlived the refreshes
    eventually(lambda: not server.admin.node("n10").holds)
    expect(verdict).to_contain_text("It has no hold")
    page.keyboard.press("Enter")
    page.wait_for_timeout(300)
    assert not server.admin.node("n10").holds, "a second Enter must not drain it again"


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


def shared_cluster(server):
    """acme runs, and waits for what rival has. Returns the name, which is markup, of all that is named."""
    admin, name = server.admin, MARKUP
    for number in (1, 2, 3):
        room = {"cpu": 8, "gpu": 4, "address": "127.0.0.1", "labels": {"rack": name}}
        admin.put_node(Node(f"Gpu-{number}", heartbeat=False, **room))
    admin.drain("Gpu-3", reason=name, deadline="3h")
    admin.put_tenant("acme", quota={"gpu": 16})
    for tenant, node in (("acme", "Gpu-1"), ("rival", "Gpu-2")):
        admin.place(Workload("train", gpu=3, tenant=tenant, node=node, time_limit="5h"))
        admin.confirm("train", tenant=tenant)
    admin.drain("Gpu-2", gpus=[3], reason="Xid 79")
    member = Workload("member", gpu=4, tenant="acme", time_limit="1h")
    admin.place_gang(Gang(name, [member], wait=True))
    admin.apply(
        deployments=[
            Deployment("chat", tenant="acme", workload={"cpu": 1, "service": name, "port": 1})
        ]
    )
    admin.confirm("chat-0", tenant="acme")
    return quote(name, safe="")


@pytest.mark.parametrize("role", ["admin", "read-only", "tenant"])
def test_every_page_under_every_role_on_a_phone(serve, page, role):
    server = serve()
    name, is_tenant = shared_cluster(server), role == "tenant"
    token = server.admin.create_token(role, tenant="acme" if is_tenant else None)
    page.set_viewport_size({"width": 390, "height": 800})
    sign_in(page, server, token.secret)
    sent = Traffic("chat-0", "Gpu-1", 2, requests=9, errors=1, blocks=8, hits=6)
    pages = {
        "": ["acme's share", "acme/train"] if is_tenant else ["Gpu-3", "yes, drained"],
        "workloads?q=TRAIN": ["acme/train", *["rival/train"] * (not is_tenant)],
        "workload/train?tenant=acme": ["running", "3 gpu", "Gpu-1", "confirmed"],
        "workload/long-gone": ["none of that name"],
        f"gang/{name}?tenant=acme": [MARKUP, "place in line", "in 5h", "acme/member"],
        "queue": [MARKUP, "Room is set aside for it on Gpu-1", "Drains hold 1 of the nodes"],
        "timeline": [MARKUP, "set aside", "acme/train"],
        "teams": ["acme", "guarantee"],
        "team/acme": ["Its share", MARKUP, "acme/chat-0"],
        "services": ["acme/chat", "1 of 1", "75%"],
        f"service/{name}?tenant=acme": [MARKUP, "edge"],
        "deployment/chat?tenant=acme": ["ready", "acme/chat-0"],
        "drains": ["None is on a node", "None of your nodes is held"]
        if is_tenant
        else [MARKUP, "in 3h", "GPU 3", "Xid 79"],
        "node/Gpu-2": ["there is no node"] if is_tenant else ["rival/train", "Xid 79"],
        "events?kind=node&q=xid": ["There are none"] if is_tenant else ["held by admin: Xid 79"],
        "search?q=A": ["acme/chat", "acme/train"],
    }
    for address, texts in pages.items():
        server.admin.gateway_heartbeat("edge", MARKUP, tenant="acme", traffic=[sent])
        page.goto(f"{server.url}/#/{address}")
        shows(page, *texts)
        assert not is_tenant or "rival" not in page.content(), address
        assert not is_tenant or page.locator("a[href^='#/node']").count() == 0, address
    if is_tenant:
        server.admin.drain("Gpu-1", deadline="4h", reason="for rival")
        page.get_by_role("link", name="Drains").press("Enter")
        shows(page, "acme/train", "in 4h")
        assert "rival" not in page.content()


def test_any_name_is_found_by_keyboard_and_a_view_outlasts_back_and_a_failover(
    serve, postgres, page
):
    db = postgres.new_database()
    leader, standby = serve(db), serve(db)
    leader.admin.put_node(Node("n", heartbeat=False))
    leader.admin.place_each(Workload(f"Job-{number}") for number in range(120))
    sign_in(page, standby)
    page.get_by_label("Search").fill("job-11")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Job-11", exact=True).press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Job-11")

    page.get_by_role("link", name="Workloads", exact=True).press("Enter")
    page.get_by_label("Name has").fill("job")
    page.get_by_role("link", name="Next").press("Enter")
    expect(page.locator("main")).to_contain_text("51 to 100 of 120")
    page.go_back()
    page.emulate_media(color_scheme="dark")
    expect(page.get_by_label("Name has")).to_have_value("job")
    leader.process.terminate()
    standby.admin.place(Workload("job-after"))
    expect(page.locator("main")).to_contain_text("1 to 50 of 121")
    expect(page.locator("#lost")).to_be_hidden()


def test_a_worker_is_shown_while_it_finishes_and_a_search_finds_no_secret(serve, page):
    server = serve()
    admin = server.admin
    admin.put_node(Node("a", address="127.0.0.1", heartbeat=False))
    admin.adopt(Workload("w", service="chat", port=1, env={"KEY": "hunter2"}), "a")
    admin.gateway_heartbeat("edge", "chat", traffic=[Traffic("w", "a", 3)])
    admin.drain("a")
    sign_in(page, server, where="#/services")
    expect(page.get_by_role("row").filter(has_text="finishing")).to_contain_text("3")
    assert server.http.get("/dashboard/events?q=hunter").json()["items"] == []


def test_the_live_demo_drains_a_node_under_traffic_and_cleans_up(page, tmp_path):
    command = [sys.executable, "-m", "moorage", "demo", "--live", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as demo:
        try:
            addresses = json.loads(demo.stdout.readline())
            children = psutil.Process(demo.pid).children()
            page.goto(addresses["dashboard"])
            expect(page.get_by_text("yes, drained")).to_be_visible()
            page.get_by_role("link", name="Teams").click()
            expect(page.locator("main")).to_contain_text("vision")
            answer = httpx.post(f"{addresses['gateway']}/v1/completions", json={}, trust_env=False)
            assert answer.text.endswith("[DONE]\n\n")
        finally:
            demo.send_signal(signal.SIGINT)
        said = demo.stderr.read()
    assert (demo.returncode, "simulated" in said, "Traceback" in said) == (0, True, False)
    assert "may be switched off (requests: " in said
    assert "nlp borrows 56 idle GPUs" in said
    assert said.count(" 0 failed") == said.count("failed")
    assert ([each.is_running() for each in children], list(tmp_path.iterdir())) == ([False] * 2, [])
