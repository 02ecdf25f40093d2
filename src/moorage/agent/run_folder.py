"""One workload's folder, which the agent shares with its supervisor. All that is known of a run is here.

identity    whose run it is, and a token that its processes carry
orders      a FIFO, which the supervisor holds open for as long as it lives
started     made just before the workload is, so that it is never started twice
log.OFFSET  its output
status      how it exited
over        nothing of it is left on the machine
"""

import codecs
import errno
import os
import re
from contextlib import suppress
from pathlib import Path

from moorage.model.programs import LAST_LINES, Exit, Log, exit_of

CHUNK = 2**17  # bytes


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def text(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self.path / name).read_text()
        return ""

    def token(self) -> str:
        return self.text("identity").partition(" ")[0]

    def is_supervised(self) -> bool:
        return self.order("")

    def order(self, line: str) -> bool:
        """Send a line to its supervisor. False if it has none."""
        try:
            fifo = os.open(self.path / "orders", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return False
            raise
        with suppress(BrokenPipeError, BlockingIOError):
            os.write(fifo, f"{line}\n".encode() if line else b"")
        os.close(fifo)
        return True

    def exit(self) -> Exit:
        status, lines = self.text("status"), re.split(r"[\r\n]+", self.log(None).text.strip())
        return exit_of(
            Exit(int(status) if status else None, tuple(filter(None, lines[-LAST_LINES:])))
        )

    def log(self, after: int | None) -> Log:
        """A chunk from that offset, or from the oldest that is kept. With None, the last chunk."""
        is_over, data = not self.is_supervised(), b""
        with suppress(FileNotFoundError):  # the supervisor has just removed the older file
            files = sorted((int(path.suffix[1:]), path) for path in self.path.glob("log.*"))
            end = files[-1][0] + files[-1][1].stat().st_size if files else 0
            after = max(
                end - CHUNK if after is None else min(after, end), files[0][0] if files else 0
            )
            for start, path in files:
                if start <= after + len(data):
                    with path.open("rb") as file:
                        file.seek(after + len(data) - start)
                        data += file.read(CHUNK - len(data))
            is_over &= after + len(data) == end
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(data, final=is_over)
        return Log(text, (after or 0) + len(data) - len(decoder.getstate()[0]), is_over)
