"""The examples in the README and the docs, run as a reader would run them."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest

from moorage.formats import read_applied, read_fleet, read_workloads
from moorage.gateway.settings import Settings
from moorage.gateway.upstream import targets
from moorage.kube.settings import SettingsFile
from moorage.server.routes import API
from moorage.server.settings import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def needs_server(page):
    return blocks(page, "console server") or "Client()" in page.read_text("utf-8")


def needs_slurm(page):
    return blocks(page, r"\w+ slurm")


def pages_with(*languages):
    chosen = [
        pytest.param(
            page,
            id=page.name,
            marks=[pytest.mark.service] if needs_server(page) or needs_slurm(page) else [],
        )
        for page in PAGES
        if any(blocks(page, language) for language in languages)
    ]
    return pytest.mark.parametrize("page", chosen)


@pytest.fixture(autouse=True)
def _in_a_clone(request, tmp_path, monkeypatch):
    """A page that talks to a server gets a new one."""
    page = request.getfixturevalue("page") if "page" in request.fixturenames else None
    if page and needs_server(page):
        profile = re.search(r"serve --profile (\w+)|$", page.read_text("utf-8"))[1]
        monkeypatch.setenv("MOORAGE_URL", request.getfixturevalue("serve")(profile=profile).url)
    if page and needs_slurm(page):
        request.getfixturevalue("new_slurm")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pages_with("pycon", "pycon slurm")
def test_python_examples_print_what_they_show(page):
    text = "\n".join(blocks(page, "pycon(?: slurm)?"))
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner().run(examples) == (0, len(examples.examples))


@pages_with("console", "console server", "console slurm")
def test_commands_print_what_they_show(page, moorage):
    text = "".join(blocks(page, "console(?: server| slurm)?"))
    unrun, *examples = re.split(r"^\$ moorage ", text, flags=re.M)
    assert (unrun, bool(examples)) == ("", True)
    for example in examples:
        command, _, shown = example.partition("\n")
        result = moorage(*shlex.split(command))
        printed = re.sub(r" +\n", "\n", result.out + result.err)
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pages_with("yaml", "csv")
def test_sample_files_are_read(page, file):
    for language in ("yaml", "csv"):
        for text in blocks(page, language):
            path = file(f"sample.{language}", text)
            assert (
                read_workloads(path) if text.startswith("workloads") else read_fleet(path).nodes()
            )


@pages_with("yaml applied")
def test_files_to_apply_are_read(page, file):
    for text in blocks(page, "yaml applied"):
        assert read_applied(file("sample.yaml", text))["deployments"]


def test_the_settings_in_the_docs_are_read(file):
    (text,) = blocks(ROOT / "docs" / "server.md", "yaml settings")
    assert settings(file("settings.yaml", text), {}).fleet["strategy"] == "tight"


def test_the_tenants_in_the_docs_are_read(file):
    (text,) = blocks(ROOT / "docs" / "kubernetes.md", "yaml tenants")
    assert SettingsFile(str(file("s.yaml", text)), preempt=True).current.tenants["nlp"].weight == 2


def test_the_workers_in_the_docs_are_read(file):
    (text,) = blocks(ROOT / "docs" / "gateway.md", "yaml workers")
    big, small = targets.from_file(file("workers.yaml", text), Settings())
    assert (big.worker.cap, big.key, small.worker.device) == (64, "s3cret", "cpu")


def documented_routes():
    """From the table's first column. A bare word replaces the last part of the path before it."""
    table = (ROOT / "docs" / "api.md").read_text("utf-8").partition("| under `/v1` |")[2]
    for cell in re.findall(r"^\| (`.*?) \|", table.partition("\n\n")[0], re.M):
        methods, current, parent = [], [], ""
        for item in re.findall(r"`(.*?)`", cell):
            method, _, path = item.rpartition(" ")
            if path.isupper():  # as in `PUT`, `DELETE /path`
                methods.append(path)
                continue
            current, methods = [*methods, method] if method else current, []
            path = path if path.startswith("/") else f"{parent}/{path}"
            parent = path.rpartition("/")[0]
            yield from (f"{method} /v1{path}" for method in current)


def test_the_docs_list_every_route_and_no_other():
    assert set(documented_routes()) == {f"{route.method} {route.path}" for route in API}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("latin-1"), re.M)
            assert anchor in ["", *(title.lower().replace(" ", "-") for title in headings)], target
