"""GET /openapi.json, from the very types that read the requests.

A route names them in its `opt`, as `body`, `form` (beside its `file`), `query` and `error`.
"""

from importlib.metadata import version

import msgspec
from litestar import Litestar, get
from litestar.routes import HTTPRoute

from tokenlane.apis.http.body import HttpRequest
from tokenlane.pipeline.json_object import Json


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(msgspec.Struct):
    error: ErrorDetail


@get("/openapi.json")
async def openapi(request: HttpRequest) -> Json:
    """This document."""
    return _document(request.app)


def _document(app: Litestar) -> Json:
    handlers = [
        (route, method.lower(), handler)
        for route in app.routes
        if isinstance(route, HTTPRoute) and route.path.split("/")[1] not in ("", "inspect")
        for handler in route.route_handlers
        for method in set(handler.http_methods) - {"OPTIONS"}
    ]
    kinds = [Error, *(kind for _, _, handler in handlers for kind in handler.opt.values())]
    references, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    contents = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths: dict[str, Json] = {}
    security: Json = {"security": [{"key": []}]} if app.state.settings.api_keys else {}
    for route, method, handler in handlers:
        query = (
            components[kind.__name__]["properties"] if (kind := handler.opt.get("query")) else {}
        )
        error = handler.opt.get("error", Error)
        # Of a handler's several paths, the one under /v1 has its plain name.
        alias = len(handler.paths) > 1 and not route.path.startswith("/v1/")
        suffix = f"_at{route.path.replace('/', '_')}" if alias else ""
        operation = paths.setdefault(route.path_format, {})[method] = {
            "operationId": handler.handler_name + suffix,
            "summary": (handler.fn.__doc__ or handler.handler_name).partition("\n")[0],
            "parameters": [
                *(
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in route.path_parameters
                ),
                *({"name": name, "in": "query", "schema": each} for name, each in query.items()),
            ],
            "responses": {
                "200": {"description": "The result, or with `stream`, server-sent events."},
                "default": {"description": "An error.", "content": contents[error]},
            },
        }
        if body := handler.opt.get("body"):
            operation["requestBody"] = {"required": True, "content": contents[body]}
        if form := handler.opt.get("form"):
            fields = components[form.__name__]
            schema = {
                "type": "object",
                "properties": {"file": {"type": "string", "format": "binary"}}
                | fields["properties"],
                "required": sorted({"file", *fields["required"]}),
            }
            content = {"multipart/form-data": {"schema": schema}}
            operation["requestBody"] = {"required": True, "content": content}
        operation |= {} if route.path == "/health" else security
    paths["/v1/responses"]["get"] = {
        "operationId": "connect",
        "summary": "A WebSocket. Each `response.create` frame holds a body of POST /v1/responses.",
        "responses": {"101": {"description": "The events of a stream, a frame each."}},
    } | security
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenlane", "version": version("tokenlane")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
