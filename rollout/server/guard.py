"""Who may call: holders of a key or, without one, programs on this host but not other sites' pages in its browser."""

import hmac
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiohttp import web

from rollout.protocol.errors import Unauthorized
from rollout.protocol.post import is_loopback
from rollout.server.routes import Access

# A page can post these to another site without asking it first.
_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data", "text/plain")


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def _offers(request: web.Request, key: str | None) -> bool:
    offered = request.headers.get("Authorization", "").encode(errors="replace")
    return bool(key) and hmac.compare_digest(offered, f"Bearer {key}".encode(errors="replace"))


@dataclass(frozen=True)
class Keys:
    api: str | None = field(repr=False)
    admin: str | None = field(default=None, repr=False)  # it opens every route

    def check(self, request: web.Request, access: Access) -> None:
        sites = ("none", "same-origin") if access == "page" else ("none",)
        if not self.api:
            if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") not in sites:
                raise web.HTTPForbidden(text="Requests from web pages are refused")
            if not _names_loopback(request.headers.get("Host", "localhost")):  # a page's own name, rebound to loopback
                raise web.HTTPForbidden(
                    text="Without an API key, the Host header must be localhost or a loopback address"
                )
        name, key = ("admin", self.admin) if access == "admin" and self.admin else ("API", self.api)
        if key and access != "open" and not (_offers(request, key) or _offers(request, self.admin)):
            raise Unauthorized(f"This request needs the {name} key, sent as 'Authorization: Bearer KEY'")
        if request.content_type in _FORM_TYPES:
            raise web.HTTPUnsupportedMediaType(text="Content-Type must be application/json or application/msgpack")


KEYS = web.AppKey("keys", Keys)
