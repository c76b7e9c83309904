"""Builds the OpenAPI document from the dialects' routes."""

from importlib.metadata import version
from typing import Any

import msgspec

from rollout.protocol.codec import JSON, MSGPACK, Failed
from rollout.protocol.sampling_params import RANGES
from rollout.server.compat.body import Body
from rollout.server.route import Access, Route

JsonObject = dict[str, Any]


def openapi_document(dialects: dict[str, list[Route]], nested_bodies: list[type[Body]]) -> JsonObject:
    """Describes every route. `nested_bodies` are the dialects' bodies that come only inside others."""
    routes = [(dialect, route) for dialect, its_routes in dialects.items() for route in its_routes]
    types: list[Any] = [Failed]
    for _, route in routes:
        types += [route.body, route.reply]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    _add_unannotated_rules(components, [*types, *nested_bodies])

    failed = schemas[0]
    paths: JsonObject = {}
    for (dialect, route), body, reply in zip(routes, schemas[1::2], schemas[2::2], strict=True):
        operations = paths.setdefault(route.path.replace(":.+", ""), {})
        method = route.method.lower()
        if method in operations:
            _add_dialect(operations[method], dialect, body, reply)
        else:
            operations[method] = _operation(dialect, route, body, reply, failed)
    keys = {name: {"type": "http", "scheme": "bearer"} for name in ("api", "admin", "recording")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rollout", "version": version("rollout-engine")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": keys},
    }


def _add_unannotated_rules(components: JsonObject, types: list[Any]) -> None:
    """Adds what the structs check in code, and msgspec therefore cannot see."""
    for name, (_, low, high) in RANGES.items():
        components["SamplingParams"]["properties"][name] |= {"minimum": low, "maximum": high}
    for kind in types:
        if isinstance(kind, type) and issubclass(kind, Body):
            properties = components[kind.__name__]["properties"]
            for name, value in kind.neutral_values.items():
                properties.setdefault(name, {"const": value})  # a subclass may honour the field after all
            properties |= {name: {} for name in sorted(kind.ignored_fields)}


def _operation(dialect: str, route: Route, body: JsonObject, reply: JsonObject, failed: JsonObject) -> JsonObject:
    parameters = []
    if "{name" in route.path:
        parameters.append({"name": "name", "in": "path", "required": True, "schema": {"type": "string"}})
    reply_content = {"text/*": {}} if route.reply is str else _content(dialect, reply)
    refusal_content = _content(dialect, failed if dialect == "native" else {})
    operation: JsonObject = {
        "tags": [dialect],
        "security": _security(route.access),
        "parameters": parameters,
        "responses": {
            "200": {"description": "The reply", "content": reply_content},
            "default": {"description": "A refusal", "content": refusal_content},
        },
    }
    if body:
        operation["requestBody"] = {"content": _content(dialect, body)}
    return operation


def _add_dialect(operation: JsonObject, dialect: str, body: JsonObject, reply: JsonObject) -> None:
    """Adds a second dialect's body and reply to an operation that two dialects declare, as /generate is."""
    operation["tags"].append(dialect)
    for part, schema in ((operation["requestBody"], body), (operation["responses"]["200"], reply)):
        as_json = part["content"][JSON.content_type]
        as_json["schema"] = {"anyOf": [as_json["schema"], schema]}


def _content(dialect: str, schema: JsonObject) -> JsonObject:
    formats = (JSON, MSGPACK) if dialect == "native" else (JSON,)
    return {format.content_type: {"schema": schema} for format in formats}


def _security(access: Access) -> list[JsonObject]:
    if access == "open":
        return []
    if access in ("admin", "recording"):
        return [{access: []}]
    return [{"api": []}, {"admin": []}]
