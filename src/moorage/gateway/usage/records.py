"""Usage records, and the file that has one on each line."""

import os
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Protocol

import msgspec
import structlog
from msgspec import Meta, Struct

from moorage.formats.text.document import file_error, file_warning
from moorage.gateway.body import prompts

MAX_UNWRITTEN = 64 * 2**20  # bytes that are kept while the file cannot be written
BATCH = 128
MAX_LINE = 2**16

End = Literal["whole", "broken", "refused", "cancelled"]

log = structlog.get_logger()


class UsageRecord(Struct, gc=False):
    """Of one request, which arrived at `time`. `tokens_in` includes `tokens_cached`."""

    time: Annotated[datetime, Meta(tz=True)]
    id: str
    key: str | None
    model: str | None
    worker: str | None
    status: int | None
    end: End
    tokens_in: int
    tokens_cached: int
    tokens_out: int
    estimated: bool
    first_byte_seconds: float | None
    seconds: float


class Finished(Protocol):
    def record(self, clock_offset: float, /) -> UsageRecord: ...


_encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(UsageRecord).decode


class UsageLog:
    """The file is opened for each `flush`, so it can be rotated by moving it away."""

    def __init__(self, path: Path) -> None:
        self._path, self._unwritten, self._is_failing = path, bytearray(), False
        self.dropped = 0
        self._finished: list[Finished] = []
        try:
            with path.open("a+b", buffering=0) as file:
                if file.seekable() and file.tell():
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":  # a crash has cut its last line
                        file.write(b"\n")
        except OSError as error:
            raise file_error(str(path), None, f"cannot be written: {error.strerror}") from None

    def add(self, finished: Finished) -> None:
        """Records are made in batches, which takes half the time of making each alone."""
        self._finished.append(finished)
        if len(self._finished) >= BATCH:
            self._encode()

    def _encode(self) -> None:
        finished, self._finished, offset = self._finished, [], time.time() - time.monotonic()
        if len(self._unwritten) < MAX_UNWRITTEN:
            self._unwritten += _encode_lines([meter.record(offset) for meter in finished])
        else:
            self.dropped += len(finished)

    def flush(self) -> None:
        self._encode()
        try:
            while self._unwritten:
                with self._path.open("ab", buffering=0) as file:
                    del self._unwritten[: file.write(self._unwritten)]
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.error("usage is not written", file=str(self._path), cause=error.strerror)
            self._is_failing = True

    def close(self) -> None:
        self.flush()
        if lost := self.dropped + self._unwritten.count(b"\n"):
            log.error("usage records are lost", file=str(self._path), count=lost)


def read(path: Path) -> Iterator[UsageRecord]:
    """A line that is damaged is passed over with a warning, so that it costs no other its bill."""
    damaged = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
                try:
                    if line.strip():
                        yield _decode(line)
                except prompts.UNREADABLE as error:
                    if (damaged := damaged + 1) == number == 3:
                        raise file_error(str(path), 1, f"is no usage log: {error}") from None
                    file_warning(str(path), number, f"is left out: {error}")
    except OSError as error:
        raise file_error(str(path), None, f"cannot be read: {error.strerror}") from None
