"""A stand-in for a model server, which streams ten words a second: worker.py PORT [SECONDS_TO_LOAD]"""

import json
import os
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

READY_AT = time.monotonic() + float(sys.argv[2] if len(sys.argv) > 2 else 0)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if time.monotonic() >= READY_AT else 503)
        self.end_headers()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        word = {"choices": [{"delta": {"content": f"{os.environ.get('WORD', 'hello')} "}}]}
        with suppress(ConnectionError):
            for _ in range(asked.get("max_tokens", 3)):
                self.wfile.write(f"data: {json.dumps(word)}\n\n".encode())
                time.sleep(0.1)
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 256
with ThreadingHTTPServer(
    (os.environ.get("MOORAGE_ADDRESS") or "127.0.0.1", int(sys.argv[1])), Handler
) as server:
    print("listening on", server.server_port, flush=True)
    server.serve_forever()
