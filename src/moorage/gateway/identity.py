"""A gateway's name on the server.

Whoever speaks under a name vouches for all that was sent under it. So a name must pass to a new
process only once the old one is gone, and that is not so while the old one finishes its streams.
A name is therefore kept in a file, which its process holds locked for as long as it lives.
"""

import fcntl
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import platformdirs


@contextmanager
def own_name(port: int) -> Iterator[str]:
    """That of an earlier gateway on this machine and port that has ended, or else a new one."""
    mark = secrets.token_hex(3)
    with ExitStack() as stack:
        with suppress(OSError):  # with nowhere to keep it, each start has a new name
            folder = platformdirs.user_state_path("moorage", ensure_exists=True)
            for number in count():
                file = stack.enter_context((folder / f"gateway-{port}-{number}").open("a+b", 0))
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
            file.seek(0)
            if kept := re.match(rb"[0-9a-f]{6}", file.read(6)):
                mark = kept[0].decode()
            else:
                file.truncate(0)
                file.write(mark.encode())
        yield f"{socket.gethostname()}:{port}-{mark}"
