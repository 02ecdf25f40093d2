"""Fifty bodies of 10 MiB at once: the gateway's memory, and how long a small request waits meanwhile.

python benchmarks/gateway_bodies.py --release CHECKOUT/src
"""

import argparse
import asyncio
import os
import re
import time
from pathlib import Path

import proxying
import uvloop

COUNT, SIZE = 50, 10 * 2**20


async def longest_wait(port, large):
    (small,), longest = proxying.chats(1, 2_000), 0
    burst = asyncio.create_task(asyncio.to_thread(uvloop.run, proxying.drive(port, large, COUNT)))
    while not burst.done():
        began = time.monotonic()
        await proxying.drive(port, [small], 1)
        longest = max(longest, time.monotonic() - began)
        await asyncio.sleep(0.02)
    await burst
    return longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", required=True, type=Path, help="its folder src")
    released = os.environ | {"PYTHONPATH": str(parser.parse_args().release.resolve())}
    large, (*behind, port) = proxying.chats(1, SIZE) * COUNT, proxying.free_ports(5)
    flags = [part for url in proxying.urls(behind) for part in ("--worker", url)]
    print("| version | most memory, MiB | longest wait of a small request, s |")
    with proxying.workers(behind):
        for title, env in (("this", None), ("the release", released)):
            with proxying.moorage(port, "prefix-aware", *flags, env=env) as gateway:
                wait = uvloop.run(longest_wait(port, large))
                status = Path(f"/proc/{gateway.pid}/status").read_text()
                most = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1_024
                print(f"| {title} | {most:.0f} | {wait:.2f} |")


if __name__ == "__main__":
    main()
