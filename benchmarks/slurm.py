"""How `status` and `deadlines` grow with the cluster. The daemon is a mock, so this is our part alone.

python benchmarks/slurm.py
"""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

from moorage.slurm import SlurmControl


def number(value):
    return {"set": True, "infinite": False, "number": value}


def listings(size):
    """Each item is padded with as many fields as a real one has."""
    padding = {f"field_{i}": number(i) if i % 3 else "text" for i in range(50)}
    nodes = [{"name": f"n{i:05}", "state": ["MIXED"], "cpus": 64, **padding} for i in range(size)]
    running = {"job_state": ["RUNNING"], "start_time": number(2 * 10**9), **padding}
    jobs = [
        {"job_id": i, "time_limit": number(1 + i % 600), **running}
        | {"nodes": f"n{i % size:05}" if i % 4 else f"n[{i % size:05}-{i % size + 3:05}]"}
        for i in range(5 * size)
    ]
    replies = {"ping": {}, "nodes": {"nodes": nodes}, "jobs": {"jobs": jobs}}
    return {name: json.dumps(reply).encode() for name, reply in replies.items()}


class Daemon(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path.rpartition("/")[2])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.replies[self.server.asked[-1]])

    def log_message(self, *_):
        pass


def main():
    sizes = {size: listings(size) for size in (1_000, 10_000)}
    seconds = {size: [] for size in sizes}
    with ThreadingHTTPServer(("127.0.0.1", 0), Daemon) as daemon:
        threading.Thread(target=daemon.serve_forever, daemon=True).start()
        for size in [*sizes] * 7:
            daemon.replies, daemon.asked = sizes[size], []
            names, started = [f"n{i:05}" for i in range(size)], time.perf_counter()
            with SlurmControl.rest(f"http://127.0.0.1:{daemon.server_port}", token="x") as slurm:
                assert slurm.status(names).mixed == len(slurm.deadlines(names)) == size
            seconds[size].append(time.perf_counter() - started)
            assert daemon.asked == ["ping", "nodes", "jobs"]
    small, large = map(median, seconds.values())
    print(f"1,000 nodes: {small:.3f} s; 10,000: {large:.3f} s; {large / small:.1f} times")


if __name__ == "__main__":
    main()
