"""Who may call: holders of the API key or, without one, programs on this host but not pages in its browser."""

import hmac
from urllib.parse import urlsplit

from aiohttp import web

from rollout.protocol.errors import Unauthorized
from rollout.protocol.post import is_loopback

# A page can post these to another site without asking it first.
_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data", "text/plain")


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def check_caller(request: web.Request, api_key: str | None) -> None:
    if api_key:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path != "/health" and not hmac.compare_digest(offered, f"Bearer {api_key}".encode()):
            raise Unauthorized("This route needs the API key, sent as 'Authorization: Bearer KEY'")
    elif "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
        raise web.HTTPForbidden(text="Requests from web pages are refused")
    elif not _names_loopback(request.headers.get("Host", "localhost")):  # a page's own name, rebound to loopback
        raise web.HTTPForbidden(text="Without an API key, the Host header must be localhost or a loopback address")
    if request.content_type in _FORM_TYPES:
        raise web.HTTPUnsupportedMediaType(text="Content-Type must be application/json or application/msgpack")
