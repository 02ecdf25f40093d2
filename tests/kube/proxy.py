"""Stands between a program and the API server, so that a test can lose, delay or forge an answer."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def meddling(cluster, meddle):
    """A proxy. `meddle(path, pass_on)` may answer a call itself, with a status and a body."""

    class Proxy(BaseHTTPRequestHandler):
        def handle_one(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {key: self.headers[key] for key in ("authorization", "content-type")}
            request = http.build_request(self.command, self.path, content=body, headers=headers)
            with suppress(OSError, httpx.HTTPError, RuntimeError):
                own = meddle(self.path, lambda: http.send(request))
                answer = (
                    httpx.Response(own[0], json=own[1]) if own else http.send(request, stream=True)
                )
                self.send_response(answer.status_code)
                self.end_headers()
                for chunk in [answer.content + b"\n"] if own else answer.iter_bytes():
                    if "watch" in self.path and meddle("an event", None):
                        break
                    self.wfile.write(chunk)
                answer.close()

        do_GET = do_POST = do_PUT = do_PATCH = handle_one  # noqa: N815

        def log_message(self, *_):
            pass

    options = {"base_url": cluster.url, "verify": cluster.trust, "trust_env": False, "timeout": 90}
    with httpx.Client(**options) as http, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
