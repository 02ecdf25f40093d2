"""Stands between a program and the API server, so that a test can lose, delay or forge an answer."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.kube.cluster import PerThread


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # a connection past this many waits a second


@contextmanager
def proxy(cluster, handle):
    """`handle(request, http, caller)` answers each call. If it sends nothing, the connection closes."""

    class Caller(BaseHTTPRequestHandler):
        def handle_one(self):
            with suppress(OSError, httpx.HTTPError, RuntimeError):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                headers = {key: self.headers[key] for key in ("authorization", "content-type")}
                request = http.build_request(self.command, self.path, content=body, headers=headers)
                handle(request, http, self)

        do_GET = do_POST = do_PUT = do_PATCH = handle_one  # noqa: N815

        def answer(self, status, content=b""):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    options = {"base_url": cluster.url, "transport": PerThread(cluster.certificate), "timeout": 90}
    with httpx.Client(**options) as http, _Server(("127.0.0.1", 0), Caller) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def meddling(cluster, meddle):
    """A proxy. `meddle(path, pass_on)` may answer a call itself, with a status and a body."""

    def handle(request, http, caller):
        own = meddle(caller.path, lambda: http.send(request))
        answer = httpx.Response(own[0], json=own[1]) if own else http.send(request, stream=True)
        caller.answer(answer.status_code)
        for chunk in [answer.content + b"\n"] if own else answer.iter_bytes():
            if "watch" in caller.path and meddle("an event", None):
                break
            caller.wfile.write(chunk)
        answer.close()

    return proxy(cluster, handle)
