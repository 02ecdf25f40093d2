"""Runs `moorage` as a process of its own, forked from one that has done the imports, which take 1.5 s."""

import multiprocessing
import os
import secrets
from contextlib import contextmanager

from moorage.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "moorage.cli", "moorage.kube.scheduler"])


def _run(log, arguments):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    main(arguments)


@contextmanager
def forked(folder, *arguments):
    """The block ends with SIGKILL."""
    (log := folder / f"{arguments[0]}-{secrets.token_hex(3)}.log").touch()
    process = _CONTEXT.Process(target=_run, args=(log, list(arguments)))
    process.start()
    try:
        yield
    finally:
        was_alive = process.is_alive()
        process.kill()
        process.join()
        process.close()
        said = log.read_text()
        assert was_alive, said[-3_000:]
        assert "Traceback" not in said, said[-3_000:]
