"""How a dialect declares a route, and the JSON reply that most routes give."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from aiohttp import web

from rollout.protocol.codec import JSON

# `page` is `api`, but the status page may fetch it too. `recording` needs the key of the recording in its path.
Access = Literal["open", "page", "api", "admin", "recording"]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Route(NamedTuple):
    """A method and a path, with their handler and what the middleware and the OpenAPI document need to know."""

    method: str
    path: str
    handler: Handler
    access: Access
    body: Any = Any  # the type of the request's body
    reply: Any = Any  # the type of the reply; `str` is plain text
    generates: bool = False  # such a request can last, so it is refused when file descriptors run short


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=JSON.encode(value), status=status, content_type=JSON.content_type)
