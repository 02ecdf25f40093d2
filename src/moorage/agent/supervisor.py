"""The parent of one workload's process. It outlives the agent, bounds the log, and saves the exit status.

It runs as a script, and imports nothing of Moorage's. It reads its task as JSON on standard input, and then
orders on a FIFO: `stop SECONDS`, `pause` and `resume`. While that FIFO has a reader, the workload is there.

Only this process signals the workload. It has not yet reaped it then, so the id cannot be another's.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress

LOG_BYTES = 4 * 2**20  # of each of the last two files, which are named after their offsets
SHUTDOWN_SECONDS = 30  # the grace when this process is itself asked to stop


class LogWriter:
    def __init__(self) -> None:
        self._starts, self._size, self._file = list[int](), 0, -1

    def write(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk must not stop the workload
            if not self._starts or self._size - self._starts[-1] >= LOG_BYTES:
                self._open_next()
            self._size += os.write(self._file, data)

    def _open_next(self) -> None:
        if len(self._starts) == 2:
            os.unlink(f"log.{self._starts.pop(0)}")
        before, self._file = (
            self._file,
            os.open(f"log.{self._size}", os.O_WRONLY | os.O_CREAT, 0o600),
        )
        self._starts.append(self._size)
        if before >= 0:
            os.close(before)


def supervise(pid: int, output: int, orders: int, signals: int, log: LogWriter) -> int:
    kill_at, watched = None, [output, orders, signals]
    while True:
        has_exited = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        left = None if kill_at is None else max(kill_at - time.monotonic(), 0)
        # In its grace, what it has started may still be saving work.
        if left == 0 or (has_exited and (left is None or output not in watched)):
            break
        ready, given = select.select(watched, [], [], left)[0], []
        if output in ready:
            if data := os.read(output, 2**16):
                log.write(data)
            else:
                watched.remove(output)
        if signals in ready and signal.SIGTERM in os.read(signals, 256):
            given = [f"stop {SHUTDOWN_SECONDS}"]
        for order in given + (
            os.read(orders, 4_096).decode().splitlines() if orders in ready else []
        ):
            verb, _, seconds = order.partition(" ")
            if verb == "stop" and kill_at is None:
                kill_at = time.monotonic() + float(seconds)
                _signal(pid, signal.SIGTERM)
            _signal(pid, signal.SIGSTOP if verb == "pause" else signal.SIGCONT)
    _signal(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if select.select([output], [], [], 0)[0]:
        log.write(os.read(output, 2**20))
    return status


def _signal(group: int, number: int) -> None:
    with suppress(OSError):
        os.killpg(group, number)


def main() -> None:
    task = json.load(sys.stdin)
    if os.fork():  # so that no agent has to reap it
        return
    os.close(os.open(os.path.join(task["folder"], "started"), os.O_CREAT | os.O_EXCL, 0o600))
    os.set_inheritable(task["orders"], False)
    (signals, wakeup), (output, written), log = os.pipe(), os.pipe(), LogWriter()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    streams += [(os.POSIX_SPAWN_DUP2, written, stream) for stream in (1, 2)]  # type: ignore[misc]
    try:
        pid = os.posix_spawn(
            task["program"],
            task["arguments"],
            task["env"],
            file_actions=streams,
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP),
        )
    except OSError as error:
        os.chdir(task["folder"])
        log.write(f"{task['arguments'][0]}: {error.strerror}\n".encode())
        status = 126
    else:
        os.chdir(task["folder"])
        os.close(written)
        status = supervise(pid, output, task["orders"], signals, log)
    with suppress(OSError), open("status", "w") as file:
        file.write(str(status))
    os.close(task["orders"])
    with suppress(OSError):  # there may be no agent just now
        os.write(os.open(task["notify"], os.O_WRONLY | os.O_NONBLOCK), b"\n")


if __name__ == "__main__":
    main()
