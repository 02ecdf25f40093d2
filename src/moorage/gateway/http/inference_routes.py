"""The routes on which engines run a model. Their other routes may load adapters, or stop the engine."""

import re

_ANYWHERE = b"""chat/completions completions completion embeddings embedding embed generate
    generate_stream infill rerank reranking pooling tokenize detokenize""".split()
_UNDER_V1 = b"""responses messages messages/count_tokens score classify moderations
    audio/transcriptions audio/translations audio/speech""".split()  # too generic without /v1/

PATHS = {b"/" + r for r in _ANYWHERE} | {b"/v1/" + r for r in (*_ANYWHERE, *_UNDER_V1)}
RUN_A_MODEL = {path for path in PATHS if not path.endswith((b"tokenize", b"count_tokens"))}
GENERATING = {
    p for p in RUN_A_MODEL if re.search(rb"completion|generate|infill|responses|messages", p)
}

# No part may be empty or start with a dot or a %, so no engine can read one as another route.
_FOLLOW_UPS = re.compile(
    rb"(GET|HEAD) /v1/models(/\w([\w.:@+-]|%2[Ff](?=\w))*)*"
    rb"|(GET|DELETE) /v1/responses/[\w-]{1,256}"
    rb"|GET /v1/responses/[\w-]{1,256}/input_items"
    rb"|POST /v1/responses/[\w-]{1,256}/cancel"
)


def is_inference(method: bytes, path: bytes) -> bool:
    return method == b"POST" and path in PATHS


def is_completion(method: bytes, path: bytes) -> bool:
    """OpenAI's two routes for that, on which engines take token ids and hand prompts over."""
    return method == b"POST" and path.endswith(b"/completions") and path in PATHS


def is_open_to_named_keys(method: bytes, path: bytes) -> bool:
    """Inference, the list of models, and what can be done with a stored response."""
    return is_inference(method, path) or bool(_FOLLOW_UPS.fullmatch(b"%b %b" % (method, path)))
