"""When a request may be sent again. Never once a byte of a reply has gone to the client.

| what happened                           | the worker is | sent again                  |
|-----------------------------------------|---------------|-----------------------------|
| no connection                           | inhibited     | always, elsewhere           |
| it hung up, timed out or spoke nonsense | inhibited     | if safe, elsewhere          |
| it said 429 or 503                      | passed over   | if safe, and another is free |
| a kept connection closed, with no reply | not at fault  | if safe or unread, to it    |
"""

from moorage.gateway.requests import Request

OVERLOADED = (429, 503)

# A worker that drops a request later than this has had the time to act on it.
JUST_CLOSED_SECONDS = 0.5

_IDEMPOTENT = {b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE", b"TRACE"}
_ANYWHERE = b"""chat/completions completions completion embeddings embedding embed generate
    generate_stream infill rerank reranking pooling tokenize detokenize""".split()
_UNDER_V1 = b"""responses messages messages/count_tokens score classify moderations
    audio/transcriptions audio/translations audio/speech""".split()  # bare, these could be anything
_INFERENCE = {b"/" + r for r in _ANYWHERE} | {b"/v1/" + r for r in (*_ANYWHERE, *_UNDER_V1)}


def is_safe_twice(request: Request) -> bool:
    return request.method in _IDEMPOTENT or (
        request.method == b"POST" and request.path in _INFERENCE
    )


def after_a_stale_link(request: Request, *, unread: bool, seconds: float) -> bool:
    return is_safe_twice(request) or (unread and seconds < JUST_CLOSED_SECONDS)
