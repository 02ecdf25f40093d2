"""Checks and rewrites a named key's request, once its body has arrived."""

from moorage.gateway.body import forms, prompts
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.http import headers, inference_routes, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.named_key import NamedKey
from moorage.gateway.http.requests import Request
from moorage.gateway.keys import rewriting
from moorage.gateway.usage.limits import RateLimiter
from moorage.gateway.usage.meter import Meter


def admit(
    request: Request, key: NamedKey, limiter: RateLimiter, meter: Meter
) -> LocalReply | Fields | None:
    """A refusal, or else the body's fields if they were read. What is admitted is counted."""
    is_inference = inference_routes.is_inference(request.method, request.path)
    if (is_inference or meter.model) and not key.may_use(meter.model):
        known = ", ".join(sorted(key.models))
        return local_replies.error(404, "model_not_found", f"this key's models are {known}")
    meter.prompt_estimate()  # of the body as the client sent it
    request.lines = headers.without_accept_encoding(request.lines)
    fields = None
    if is_inference and not (b"/audio/" in request.path and forms.boundary(request.body)):
        try:
            fields, meter.removes_chunk = rewriting.rewrite(request, key.name)
        except prompts.UNREADABLE as error:
            return local_replies.not_json(error)
    over = meter.count_against(key, limiter)
    return local_replies.rate_limited(*over) if over else fields
