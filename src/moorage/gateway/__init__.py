"""`moorage gateway`: a streaming reverse proxy over a `Router`.

A request goes down this list, and its reply comes back up through callbacks:

    connection.py         a client's connection: parses requests, and answers them in order
    exchange.py           one request: routes it, queues it, and decides on retries
    route.py              what the router is told of it
    engines/prefill.py    its first leg, if it is split
    upstream/attempt.py   one try at one worker: its permit, connection and timeouts
    upstream/pool.py      the connections to that worker

`proxy.py` is the state that all requests share, and `serving.py` starts and stops the process.

A request has no task and no timer of its own, which would cost more CPU than the rest of its
handling. One tick, four times a second, checks every timeout.
"""
