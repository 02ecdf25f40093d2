"""The OpenAPI description, made from the routes' own declarations."""

import inspect
import re
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec

from moorage.formats import wire
from moorage.formats.bodies import Health, Problem
from moorage.model import limits
from moorage.model.deployments import Deployment
from moorage.model.node import Node
from moorage.model.workload import Workload
from moorage.server.http import problems
from moorage.server.http.asgi import Stream
from moorage.server.http.calls import Route

Schema = dict[str, Any]

_NAME = {"type": "string", "minLength": 1, "maxLength": limits.NAME}
_AMOUNT = {"type": ["string", "number"]}
_WHOLE = {"type": "integer"}
_RULE = {"type": ["string", "object"]}


def _mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values, "maxProperties": limits.ITEMS}


def _one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _fields_of(schema: Schema, names: str) -> dict[str, Schema]:
    return dict.fromkeys(names.split(), schema)


# The fields whose annotations say too little. The others are described by those.
_FIELDS: dict[str, Schema] = {
    **_fields_of(_NAME, "name tenant node service address slurm kubernetes"),
    **_fields_of(_AMOUNT | {"examples": [2]}, "cpu gpu"),
    **_fields_of(_AMOUNT | {"examples": ["16Gi"]}, "memory disk gpu_memory"),
    **_fields_of(_AMOUNT | {"examples": ["5m"]}, "ttl paused_ttl time_limit"),
    **_fields_of(_mapping(_AMOUNT), "extended reserved overcommit used share"),
    **_fields_of(_mapping({"type": ["string", "number", "boolean"]}), "labels metadata env"),
    **_fields_of(_one_or_many(_RULE), "taints tolerations affinity anti_affinity spread prefer"),
    **_fields_of(_one_or_many(_RULE), "soft_affinity soft_anti_affinity soft_spread"),
    **_fields_of(_one_or_many({"type": "string"}), "warm cached allow_tenants"),
    **_fields_of({"type": "object"}, "workload gang"),
    "auto_port": {"type": "boolean"},
    "command": _one_or_many(_AMOUNT),
    "port": {"anyOf": [_WHOLE, {"const": "auto"}]},
    "ready": _RULE | {"examples": [{"path": "/health", "within": "15m"}]},
    "replicas": {"type": ["integer", "object"]},
    "selector": _RULE | {"examples": ["zone in (a,b)"]},
    "gpu_groups": _one_or_many({"type": ["string", "array"], "items": _WHOLE}),
    "used_gpus": {"anyOf": [{"type": "array", "items": _WHOLE}, _mapping(_AMOUNT)]},
}
_TYPES = {str: "string", bool: "boolean", int: "integer"}


def description(routes: Sequence[Route]) -> Schema:
    kinds = {kind for route in routes for kind in (route.body, route.returns)} - {None, Stream}
    ordered = [Problem, Health, wire.Event, *sorted(kinds, key=repr)]
    found, components = msgspec.json.schema_components(
        ordered,
        schema_hook=lambda kind: {"$ref": f"#/components/schemas/{kind.__name__}"},
        ref_template="#/components/schemas/{name}",
    )
    schemas = dict(zip(ordered, found, strict=True))
    for kind in (Workload, Node, Deployment):
        parameters = inspect.signature(kind).parameters
        properties = {
            name: _FIELDS.get(name) or msgspec.json.schema(parameters[name].annotation)
            for name in wire.FIELDS[kind]
        }
        components[kind.__name__] = {
            "type": "object",
            "properties": properties,
            "additionalProperties": False,
        }
    problem = {
        "description": "A problem",
        "content": {problems.CONTENT_TYPE: {"schema": schemas[Problem]}},
    }
    paths: dict[str, Schema] = {}
    for route in routes:
        operation = _operation(route, schemas)
        operation["responses"] |= {"4XX": problem, "503": problem}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    for path, summary in (("/healthz", "The process is alive."), ("/readyz", "It can take calls.")):
        responses = {"200": {"description": "Yes", **_json(schemas[Health])}, "503": problem}
        paths[path] = {"get": {"summary": summary, "security": [], "responses": responses}}
    text = {"description": "OK", "content": {"text/plain": {}}}
    responses = {"200": text, "4XX": problem, "503": problem}
    paths["/metrics"] = {"get": {"summary": "Prometheus metrics.", "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Moorage", "version": version("moorage")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Schema]) -> Schema:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _NAME}
        for name in re.findall(r"\{(\w+)\}", route.path)
    ]
    parameters += [
        {"name": name, "in": "query", "schema": {"type": _TYPES[kind]}}
        for name, kind in route.query.items()
    ]
    headers = {
        "Idempotency-Key": route.idempotency_key,
        "If-Match": route.if_match,
        "Last-Event-ID": route.returns is Stream,
    }
    parameters += [
        {"name": name, "in": "header", "schema": {"type": "string"}}
        for name in headers
        if headers[name]
    ]
    content = (
        {"content": {"text/event-stream": {}}}
        if route.returns is Stream
        else _json(schemas.get(route.returns, {}))
    )
    return {
        "operationId": route.function.__name__,
        "summary": " ".join((route.function.__doc__ or "").split()),
        "description": f"Roles: {', '.join(route.roles)}.",
        "parameters": parameters,
        **({"requestBody": _json(schemas[route.body])} if route.body else {}),
        "responses": {
            str(status): {"description": HTTPStatus(status).phrase}
            | ({} if status == 204 else content)
            for status in route.statuses
        },
    }


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
