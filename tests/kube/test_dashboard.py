"""The scheduler's own dashboard, and a server's with pods and Slurm jobs, in real Chromium."""

from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from moorage import Node
from tests.browser import shows, sign_in
from tests.services import eventually, free_port

TOKEN = "a-secret-for-the-pages"
PHONE = {"width": 390, "height": 800}


@pytest.fixture
def scheduler(cluster, tmp_path):
    def start(**variables):
        address = f"127.0.0.1:{free_port()}"
        started = cluster.start_moorage(tmp_path, "--listen", address, **variables)
        process = cluster.until_the_end.enter_context(started)
        eventually(lambda: "standing by" in process.log.read_text())
        return SimpleNamespace(url=f"http://{address}", process=process.process)

    return start


def call(scheduler, method, path, token=TOKEN):
    headers = {"authorization": f"Bearer {token}"}
    return httpx.request(method, scheduler.url + path, headers=headers, trust_env=False)


def test_pods_and_groups_have_their_names_on_every_page_and_after_a_takeover(
    cluster, scheduler, page
):
    cluster.node("k1", labels={"rack": "r1"})
    cluster.node("k2", unschedulable=True)
    pods = [cluster.pod("web", "6")]
    leader = scheduler(MOORAGE_DASHBOARD_TOKEN=TOKEN)
    assert cluster.fate("web") == "k1"
    standby = scheduler(MOORAGE_DASHBOARD_TOKEN=TOKEN)
    in_group = {
        "labels": {"kueue.x-k8s.io/pod-group-name": "shown"},
        "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
    }
    pods += [cluster.pod(f"train-{index}", "4", metadata=in_group) for index in (0, 1)]
    volume = {"name": "v", "persistentVolumeClaim": {"claimName": "missing"}}
    pods.append(cluster.pod("stuck", volumes=[volume]))
    pods.append(cluster.pod("gated", schedulingGates=[{"name": "example.com/wait"}]))

    page.set_viewport_size(PHONE)
    sign_in(page, leader, TOKEN)
    pages = {
        "": ["2 waiting", "k2", "out of service"],
        "workloads?q=WEB": ["default/web", "placed", "k1"],
        "workload/train-0?tenant=default": ["default/shown", "place in line", "queued"],
        "gang/shown?tenant=default": ["default/train-1", "place in line"],
        "queue": ["default/shown", "2 × 4 cpu", "default/stuck", "missing"],  # noqa: RUF001
        "workload/stuck?tenant=default": ["pending", "PersistentVolumeClaim"],
        "workload/gated?tenant=default": ["has a scheduling gate"],
        "timeline": ["default/web"],
        "teams": ["default", "lately"],
        "team/default": ["default/shown", "default/web"],
        "node/k1": ["rack=r1", "default/web"],
        "events?q=train-1": ["default/train-1"],
        "search?q=s": ["default/shown", "default/stuck"],
    }
    for address, texts in pages.items():
        page.goto(f"{leader.url}/#/{address}")
        shows(page, *texts)
        shown = page.locator("main").text_content()
        hidden = [*(pod["metadata"]["uid"] for pod in pods), "gang#", "switched off"]
        assert [words for words in hidden if words in shown] == [], address
    expect(page.get_by_role("link", name="Drains")).to_be_hidden()

    assert call(leader, "GET", "/v1/shares", "wrong-secret").status_code == 401
    assert call(leader, "DELETE", "/v1/workloads/web").status_code == 405
    assert call(leader, "GET", "/v1/tokens").status_code == 404

    sign_in(page, standby, TOKEN, "#/workload/web?tenant=default")
    expect(page.locator("#lost")).to_contain_text("does not hold the Lease")
    leader.process.terminate()
    shows(page, "placed", "k1")
    cluster.delete("web")
    shows(page, "ended", "default/web")


def test_with_no_token_there_is_no_dashboard(scheduler):
    plain = scheduler()
    statuses = [call(plain, "GET", path).status_code for path in ("/", "/v1/shares", "/healthz")]
    assert statuses == [404, 404, 200]


def test_a_drain_shows_its_pods_and_slurm_jobs_until_they_are_gone(cluster, new_slurm, serve, page):
    cluster.node("k1")
    cluster.pod("web", nodeName="k1")
    job = new_slurm.job("n1", "-t5")
    server = serve(slurm="scontrol", kubeconfig=cluster.kubeconfig("moorage-server"))
    server.admin.put_node(Node("m", slurm="n1", kubernetes="k1", heartbeat=False))
    page.set_viewport_size(PHONE)
    sign_in(page, server)
    expect(page.locator(".tiles")).to_contain_text("5 idle")
    page.goto(f"{server.url}/#/node/m")
    page.get_by_label("Reason").press("Enter")
    shows(page, "Not yet", f"job {job}", "default/web", "is stopping")
    assert page.locator("main a[href^='#/workload']").count() == 0
    cluster.delete("web")
    expect(page.locator("main")).not_to_contain_text("default/web")
    shows(page, "Not yet", f"job {job}")
    new_slurm.run("scancel", job)
    shows(page, "Yes. It is drained.")
    page.get_by_role("link", name="Drains").press("Enter")
    shows(page, "the node", "drained")
