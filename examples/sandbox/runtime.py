"""A toy runtime for `moorage agent`: each sandbox is a real process, which counts in a file.

    runtime.py FOLDER start | stop | pause | resume | list

A real one would call a VM manager or a container engine in the same five places. Each command is
safe to run twice, and gets its workload from the environment.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

COUNTER = """
import sys, time
for _ in range(12_000):
    with open(sys.argv[1], "a") as file:
        file.write(".")
    time.sleep(0.05)
"""


def find(folder, handle):
    """The process, if it is alive. Its arguments tell it from a stranger that has its old id."""
    with suppress(FileNotFoundError, ValueError, psutil.Error):
        process = psutil.Process(int((folder / f"{handle}.pid").read_text()))
        if str(folder / f"{handle}.count") in process.cmdline():
            return process
    return None


def start(folder, handle):
    child = subprocess.Popen(
        [sys.executable, "-c", COUNTER, folder / f"{handle}.count"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    (folder / f"{handle}.pid").write_text(str(child.pid))


def main(folder, verb):
    if verb == "list":
        print("\n".join(path.stem for path in folder.glob("*.pid") if find(folder, path.stem)))
        return
    handle = os.environ["MOORAGE_HANDLE"]
    process = find(folder, handle)
    if process is not None and verb != "start":
        {"stop": process.kill, "pause": process.suspend, "resume": process.resume}[verb]()
    elif process is None and verb == "start":
        start(folder, handle)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
