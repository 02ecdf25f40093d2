"""A stand-in for a training job. Its members meet at member 0, and it resumes from a file after SIGTERM."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

checkpoint, steps = Path(sys.argv[1]), int(sys.argv[2])
rank, size = int(os.environ["MOORAGE_RANK"]), int(os.environ["MOORAGE_GANG_SIZE"])
leader = os.environ["MOORAGE_LEADER_ADDRESS"], int(os.environ["MOORAGE_LEADER_PORT"])
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))


def lead():
    with socket.create_server(leader) as server:
        others = [server.accept()[0] for _ in range(size - 1)]
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    print(f"{size} members {'resume' if step else 'start'} at step {step}", flush=True)
    while step < steps and not stopping:
        step += 1
        for other in others:
            other.sendall(b".")
        time.sleep(0.1)
    checkpoint.write_text(str(step))
    print(f"saved step {step}")


def follow():
    with socket.socket() as connection:
        while connection.connect_ex(leader):
            time.sleep(0.1)
        while connection.recv(1):  # until member 0 has saved, and gone
            pass


lead() if rank == 0 else follow()
