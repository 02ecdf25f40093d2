"""An inference engine, simulated from what vLLM and SGLang send. It shares no code with the gateway.

A token is a word. The cache is of whole blocks, and evicts the least recently used, tails first.
"""

import json
import threading
import time
import zlib
from collections import OrderedDict, deque
from contextlib import contextmanager, suppress

import msgspec
import zmq

from tests.gateway.rig import END, STREAM, Worker, chunk, reply

FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    ),
    "BlockRemoved": ("block_hashes", "medium"),
    "AllBlocksCleared": (),
}


def tokenize(body):
    if isinstance(body.get("prompt"), list):
        return body["prompt"]
    turns = (f"<{each['role']}> {each['content']}" for each in body.get("messages", ()))
    words = (body.get("prompt") or " ".join([*turns, "<assistant>"])).split()
    return [zlib.crc32(word.encode()) % 50_000 for word in words]


def json_reply(value, status=200):
    return reply(msgspec.json.encode(value), status, b"content-type: application/json\r\n")


class Publisher:
    """`send(frames)` can be replaced, to lose, repeat or reorder what is published live."""

    def __init__(self, ports=(0, 0), kept=10_000, is_old=False):
        self._context = zmq.Context()
        self._live, self._replay = map(self._context.socket, (zmq.PUB, zmq.ROUTER))
        self.ports = []
        for socket, port in zip((self._live, self._replay), ports, strict=True):
            socket.linger = 0
            socket.bind(f"tcp://127.0.0.1:{port or '*'}")
            self.ports.append(int(socket.last_endpoint.rpartition(b":")[2]))
        self.kept, self._count, self._is_old = deque(maxlen=kept), 0, is_old
        self.send = self.really_send = self._live.send_multipart
        self._thread = threading.Thread(target=self._serve_replays, daemon=True)
        self._thread.start()

    def publish(self, events):
        if self._is_old:
            events = [[e["type"], *(e.get(name) for name in FIELDS[e["type"]])] for e in events]
        frames = [b"", self._count.to_bytes(8), msgspec.msgpack.encode([time.time(), events, 0])]
        self._count += 1
        self.kept.append(frames)
        self.send(frames)

    def _serve_replays(self):
        with suppress(zmq.ContextTerminated), self._replay:
            while True:
                reader, _, start = self._replay.recv_multipart()
                due = [frames for frames in list(self.kept) if frames[1] >= start]
                for frames in [*due, [b"", b"\xff" * 8, b""]]:
                    self._replay.send_multipart([reader, b"", *frames[self._is_old :]])

    def close(self):
        self._live.close()
        self._context.term()
        self._thread.join()


class Engine(Worker):
    """Prompts are computed one at a time. `is_old` has events as arrays, and replays without a topic."""

    def __init__(
        self,
        dialect="vllm",
        blocks=10_000,
        block_size=16,
        prefill_seconds=0.0,
        token_seconds=0.0,
        **publishing,
    ):
        self.dialect, self.blocks, self.block_size = dialect, blocks, block_size
        self.prefill_seconds, self.token_seconds = prefill_seconds, token_seconds  # for a token
        self.cache, self.publisher = OrderedDict(), Publisher(**publishing)
        self.running = self.waiting = self.generated = self.hits = self.fetched = 0
        self.own_routes = {}  # a path that the gateway asks for -> a function that gives the reply
        self._lock, self._prefilling = threading.Lock(), threading.Lock()
        super().__init__()
        self.act = self.generate

    def restart(self):
        with self._lock:
            self.publisher.close()
            self.cache, self.publisher = OrderedDict(), Publisher(self.publisher.ports)

    def die(self):
        super().die()
        with self._lock:
            self.publisher.send = lambda frames: None
            self.publisher.close()

    def answer_gateway(self, seen):
        live, replay = self.publisher.ports
        if seen.target in self.own_routes:
            return self.own_routes[seen.target]()
        match self.dialect, seen.target:
            case _, "/metrics":
                return reply(self._metrics().encode())
            case _, "/tokenize":
                return json_reply({"tokens": tokenize(json.loads(seen.body))})
            case "vllm", "/kv_event_sources":
                ends = {"endpoint": f"tcp://*:{live}", "replay_endpoint": f"tcp://*:{replay}"}
                return json_reply({"0": ends})
            case "sglang", "/server_info":
                ports = {"endpoint_port_base": live, "replay_endpoint_port_base": replay}
                return json_reply({"kv_events": {"endpoint_host": "*", "dp_size": 1, **ports}})
        return super().answer_gateway(seen)

    def _metrics(self):
        running, waiting = {
            "vllm": ("num_requests_running", "num_requests_waiting"),
            "sglang": ("num_running_reqs", "num_queue_reqs"),
        }[self.dialect]
        figures = {
            running: self.running,
            waiting: self.waiting,
            "inter_token_latency_seconds_count": self.generated,
            "inter_token_latency_seconds_sum": self.generated * self.token_seconds,
        }
        return "".join(f'{self.dialect}:{k}{{model_name="m"}} {v}\n' for k, v in figures.items())

    @contextmanager
    def _counted(self, gauge):
        with self._lock:
            setattr(self, gauge, getattr(self, gauge) + 1)
        try:
            yield
        finally:
            with self._lock:
                setattr(self, gauge, getattr(self, gauge) - 1)

    def generate(self, sock, seen):
        body = json.loads(seen.body)
        tokens, transfer = tokenize(body), body.get("kv_transfer_params") or {}
        with self._counted("waiting"):
            self._prefilling.acquire()
        with self._counted("running"):
            try:
                cached = self._compute(tokens, bool(transfer.get("do_remote_prefill")))
            finally:
                self._prefilling.release()
            details = {"cached_tokens": cached}
            answer = {"usage": {"prompt_tokens": len(tokens), "prompt_tokens_details": details}}
            if transfer.get("do_remote_decode"):
                answer["kv_transfer_params"] = {"do_remote_prefill": True, "remote_port": self.port}
            count = body.get("max_tokens", 1)
            if body.get("stream"):
                sock.sendall(STREAM + chunk(b"data: %b\n\n" % msgspec.json.encode(answer)))
            time.sleep(count * self.token_seconds)
            self.generated += count
            sock.sendall(END if body.get("stream") else json_reply(answer))

    def _compute(self, tokens, is_fetched):
        """Returns the tokens that were cached. The last one is always computed."""
        size, ids, parent = self.block_size, [], None
        for at in range(0, len(tokens) - size + 1, size):
            parent = hash((parent, *tokens[at : at + size]))
            ids.append(parent := parent if self.dialect == "sglang" else parent % 2**64)
        held = next((i for i, own in enumerate(ids) if own not in self.cache), len(ids))
        cached = min(held, (len(tokens) - 1) // size) * size
        self.hits += cached
        self.fetched += is_fetched * (len(tokens) - cached)
        time.sleep(0 if is_fetched else (len(tokens) - cached) * self.prefill_seconds)
        with self._lock:
            self._store(ids, held, tokens)
        return cached

    def _store(self, ids, held, tokens):
        for own in reversed(ids):
            self.cache[own] = None
            self.cache.move_to_end(own)
        stored = {
            "type": "BlockStored",
            "block_hashes": ids[held:],
            "parent_block_hash": ids[held - 1] if held else None,
            "token_ids": tokens[held * self.block_size : len(ids) * self.block_size],
            "block_size": self.block_size,
            "medium": "GPU",
        }
        evicted = [self.cache.popitem(False)[0] for _ in range(len(self.cache) - self.blocks)]
        removed = {"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU"}
        if events := [each for each in (stored, removed) if each["block_hashes"]]:
            self.publisher.publish(events)
