"""What `deploy/` ships. The API server checks the manifests, in `tests/kube`."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from moorage import Node, Workload
from moorage.cli import build_app
from tests.services import ADMIN, missing

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"


def commands():
    for unit in DEPLOY.glob("systemd/*.service"):
        yield shlex.split(re.search(r"^ExecStart=(.*)", unit.read_text(), re.M)[1])[1:]
    for manifest in DEPLOY.glob("kubernetes/*.yaml"):
        for item in yaml.safe_load_all(manifest.read_text()):
            if pod := item.get("spec", {}).get("template"):
                yield pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("arguments", list(commands()), ids=lambda each: each[0])
def test_every_command_has_flags_that_exist(arguments):
    command = typer.main.get_command(build_app())
    while arguments and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert command.make_context("moorage", arguments).args == []


def queries():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    panels = json.loads((DEPLOY / "grafana/moorage.json").read_text())["panels"]
    asked = [target for panel in panels for target in panel.get("targets", ())]
    asked += [rule for group in groups for rule in group["rules"]]
    return [each["expr"].replace("$__rate_interval", "5m") for each in asked]


@pytest.fixture
def pages(serve, workers, gateway):
    """The metrics of a server and of a gateway that have both had something to do."""
    server = serve()
    server.admin.put_node(Node("a", gpu=1, address="127.0.0.1"))
    server.admin.put_tenant("team", guarantee={"gpu": 1})
    server.admin.place_each(Workload(name, gpu=1, tenant="team", wait=True) for name in "xy")
    server.admin.adopt(Workload("w", service="s", port=workers(1)[0].port), "a")
    flags = "--service", "s", "--cache-events", "--policy", "prefix-aware"
    started = gateway([], *flags, MOORAGE_URL=server.url, MOORAGE_TOKEN=ADMIN)
    started.http.get("/-/none")
    return server.http.get("/metrics").text, started.http.get("/-/metrics").text


@pytest.fixture
def promtool():
    found = subprocess.run([ROOT / ".ci/promtool.sh", "found"], capture_output=True, text=True)
    if found.returncode:
        missing("promtool is not installed; .ci/promtool.sh install")

    def run(*arguments, text=None):
        command = [found.stdout.strip(), *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_the_alerts_and_the_dashboard_name_metrics_and_labels_that_are_served(pages):
    served = {}
    for family in text_string_to_metric_families("".join(pages)):
        for sample in family.samples:
            served.setdefault(sample.name, set()).update(sample.labels.items())
    used = re.findall(r"(moorage_\w+)({.*?})?", " ".join(queries()))
    assert len(used) > 30
    for name, labels in used:
        assert set(re.findall(r'(\w+)="(\w+)"', labels)) <= served[name], name


def test_promtool_takes_every_metric_rule_and_query(pages, promtool, tmp_path):
    for page in pages:
        promtool("check", "metrics", text=page)
    promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yaml")
    rules = [{"record": f"query{number}", "expr": own} for number, own in enumerate(queries())]
    (path := tmp_path / "rules.yaml").write_text(
        json.dumps({"groups": [{"name": "g", "rules": rules}]})
    )
    promtool("check", "rules", DEPLOY / "prometheus/alerts.yaml", path)


def test_the_shell_completes_commands():
    variables = {
        "_MOORAGE_COMPLETE": "complete_bash",
        "COMP_WORDS": "moorage slurm dr",
        "COMP_CWORD": "2",
    }
    done = subprocess.run(
        [sys.executable, "-m", "moorage"], env=variables, capture_output=True, text=True
    )
    assert done.stdout.split() == ["drain"]
