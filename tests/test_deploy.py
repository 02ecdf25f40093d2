"""What `deploy/` ships. The API server checks the manifests, in `tests/kube`."""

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
from moorage.cli import app
from tests.services import ADMIN

DEPLOY = Path(__file__).parents[1] / "deploy"


def commands():
    for unit in DEPLOY.glob("systemd/*.service"):
        yield shlex.split(re.search(r"^ExecStart=(.*)", unit.read_text(), re.M)[1])[1:]
    for manifest in DEPLOY.glob("kubernetes/*.yaml"):
        for item in yaml.safe_load_all(manifest.read_text()):
            if pod := item.get("spec", {}).get("template"):
                yield pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("arguments", list(commands()), ids=lambda each: each[0])
def test_every_command_has_flags_that_exist(arguments):
    command = typer.main.get_command(app)
    while arguments and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert command.make_context("moorage", arguments).args == []


def test_the_alerts_name_metrics_and_labels_that_are_served(serve, workers, gateway):
    server = serve()
    server.admin.put_node(Node("a", address="127.0.0.1"))
    server.admin.adopt(Workload("w", service="s", port=workers(1)[0].port), "a")
    started = gateway([], "--service", "s", MOORAGE_URL=server.url, MOORAGE_TOKEN=ADMIN)
    started.http.get("/-/none")
    served = {}
    for text in (server.http.get("/metrics").text, started.http.get("/-/metrics").text):
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                served.setdefault(sample.name, set()).update(sample.labels.items())
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    used = [
        m
        for g in groups
        for r in g["rules"]
        for m in re.findall(r"(moorage_\w+)({.*?})?", r["expr"])
    ]
    assert len(used) > 10
    for name, labels in used:
        assert set(re.findall(r'(\w+)="(\w+)"', labels)) <= served[name], name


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
