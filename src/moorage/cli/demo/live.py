"""`moorage demo --live`: a real server and a real gateway, around simulated machines."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import httpx

from moorage import listening
from moorage.cli import display
from moorage.client import AsyncClient
from moorage.demo import traffic
from moorage.demo.machines import SERVICE, WORKERS, Machines
from moorage.demo.teams import Teams
from moorage.model.access import new_secret
from moorage.model.errors import MoorageError, Unavailable
from moorage.model.fields import field

CALLERS = 16


def run(address: str, as_json: bool) -> None:
    field("--listen", listening.host_and_port, address)
    with tempfile.TemporaryDirectory(prefix="moorage-demo-") as folder:
        try:
            asyncio.run(_until_stopped(folder, address, as_json))
        except* MoorageError as failures:
            raise failures.exceptions[0] from None


async def _until_stopped(folder: str, address: str, as_json: bool) -> None:
    demo = asyncio.create_task(_demo(folder, address, as_json))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, demo.cancel)
    with suppress(asyncio.CancelledError):
        await demo


async def _demo(folder: str, address: str, as_json: bool) -> None:
    say, token, outcomes = display.console(stderr=as_json).print, new_secret(), Counter[str]()
    own = {"MOORAGE_TOKEN": token, "XDG_CONFIG_HOME": folder, "XDG_STATE_HOME": folder}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        url = await enter(
            _program(own, address, "serve", "--db", f"{folder}/fleet.db", "--strategy", "tight")
        )
        client = await enter(AsyncClient(url, token))
        follower = _program(
            own | {"MOORAGE_URL": url},
            "127.0.0.1:0",
            "gateway",
            "--service",
            SERVICE,
            "--name",
            "demo",
            "--policy",
            "prefix-aware",
        )
        gateway = await enter(follower)
        http = await enter(httpx.AsyncClient(base_url=gateway, trust_env=False, timeout=30))
        tasks = await enter(asyncio.TaskGroup())

        listen = partial(asyncio.start_server, traffic.answer, "127.0.0.1")
        machines = Machines(client, tasks.create_task, listen)
        await machines.start()
        while len((await client.service(SERVICE)).workers) < WORKERS:
            await asyncio.sleep(0.1)
        for _ in range(CALLERS):
            tasks.create_task(traffic.keep_calling(http, outcomes))

        addresses = {"dashboard": f"{url}/#token={token}", "gateway": gateway, "url": url}
        if as_json:
            print(json.dumps(addresses | {"token": token}), flush=True)
        say("The server and the gateway are real. The nodes and their work are simulated.\n")
        say(f"Dashboard  {addresses['dashboard']}", soft_wrap=True)
        say(f"Gateway    curl -N {gateway}/v1/chat/completions -d '{{}}'", soft_wrap=True)
        say(f"Commands   export MOORAGE_URL={url} MOORAGE_TOKEN={token}", soft_wrap=True)
        say("\nCtrl-C stops it all, and leaves nothing behind.\n")

        def report(news: str) -> None:
            requests = f"{outcomes['served']:,} served, {outcomes['failed']:,} failed"
            say(f"{news} (requests: {requests})", soft_wrap=True)

        tasks.create_task(Teams(client).keep_training(report))
        while True:
            await asyncio.sleep(4)
            await machines.drain_one(report)
            await machines.update_service(report)


@asynccontextmanager
async def _program(variables: dict[str, str], address: str, *arguments: str) -> AsyncIterator[str]:
    """Yields its URL. It has its own session, so that Ctrl-C reaches only us."""
    theirs = {key: value for key, value in os.environ.items() if not key.startswith("MOORAGE_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "moorage", *arguments, "--listen", address),
        env=theirs | variables,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stderr is not None
    line = b""
    try:
        async for line in process.stderr:
            if b'"listening"' in line:
                break
        else:
            raise Unavailable(f"moorage {arguments[0]} did not start: {line.decode().strip()}")
        reading = asyncio.create_task(_discard(process.stderr))
        yield json.loads(line)["url"]
        reading.cancel()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _discard(log: asyncio.StreamReader) -> None:
    while await log.read(2**16):
        pass
