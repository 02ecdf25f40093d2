"""The guides' steps that need agents.

Set MOORAGE_TEST_LLAMA to a folder with `llama-server` and `model.gguf` to serve a real model. Otherwise
`examples/worker.py` stands in for it.
"""

import doctest
import os
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest
from openai import OpenAI

from tests.agent.rig import WORKER
from tests.gateway.rig import Gateway
from tests.services import ADMIN, running
from tests.test_docs import ROOT, blocks

LLAMA = os.environ.get("MOORAGE_TEST_LLAMA")


@pytest.fixture(autouse=True)
def _in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def follow(page, moorage):
    """Yields after each command. A reader is slower than a process is to print, so logs are tried again."""
    for example in re.split(r"^\$ moorage ", "".join(blocks(page, "console agents")), flags=re.M)[
        1:
    ]:
        command, _, shown = example.partition("\n")
        end = time.monotonic() + 20 * command.startswith("workload logs")
        while True:
            result = moorage(*shlex.split(command))
            printed = re.sub(r" +\n", "\n", result.out + result.err)
            if not result.status and doctest.OutputChecker().check_output(
                shown, printed, doctest.ELLIPSIS
            ):
                break
            assert time.monotonic() < end, (command, printed)
        yield


def test_a_model_is_served_through_each_step(rig, moorage, tmp_path, monkeypatch):
    page, programs = ROOT / "docs/guides/llm-serving.md", Path(LLAMA or tmp_path)
    assert blocks(page, "yaml applied") == [(ROOT / "examples/chat.yaml").read_text()]
    if LLAMA:
        (tmp_path / "model.gguf").symlink_to(programs / "model.gguf")
    else:
        (programs / "llama-server").write_text(f'#!/bin/sh\nexec {shlex.join(WORKER[:-1])} "$8"\n')
        (programs / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    rig.join("a"), rig.join("b")
    server = {"MOORAGE_URL": rig.server.url, "MOORAGE_TOKEN": ADMIN}
    with (
        running(
            Gateway(tmp_path, ["--service", "chat", "--policy", "prefix-aware"], **server)
        ) as gateway,
        OpenAI(base_url=f"{gateway.ready().url}/v1", api_key="none", max_retries=0) as client,
    ):
        asked = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
        for _ in follow(page, moorage):
            chunks = client.chat.completions.create(
                model="small", max_tokens=12, temperature=0, stream=True, **asked
            )
            answer = "".join(
                chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices
            )
            assert ("Paris" if LLAMA else "hello") in answer


def test_a_gang_of_processes_is_preempted_saves_its_work_and_resumes(rig, moorage):
    for name in "ab":
        rig.join(name, "--gpu", 8, "--allow-tenant", "vision", "--allow-tenant", "nlp")
    assert len(list(follow(ROOT / "docs/guides/shared-cluster.md", moorage))) == 6
    saved = Path("step.txt").read_text()
    assert (int(saved) > 0, rig.admin.logs("fit-1", tenant="vision").text) == (
        True,
        f"2 members resume at step {saved}\n",
    )
