"""Who may call: holders of a key, or programs on this host or a trusted network, but never other sites' pages."""

import functools
import hmac
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import urlsplit

from aiohttp import web

from rollout.protocol.errors import InvalidRequest, Unauthorized
from rollout.server.route import Access
from rollout.utils.net import is_loopback

Network = IPv4Network | IPv6Network

# A page can post these to another site without asking it first.
_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data", "text/plain")
_PRIVATE_DOMAINS = (".internal", ".local", ".localhost", ".svc")  # nobody can register a name under these
_MAPPED_IPV4 = IPv6Network("::ffff:0:0/96")


def parse_network(cidr: str) -> Network:
    """Parses a value of --trusted-network. IPv4 addresses that are written as IPv6 become IPv4."""
    try:
        network = ip_network(cidr, strict=False)
    except ValueError:
        raise InvalidRequest(
            f"--trusted-network must be an address or a network such as 10.0.0.0/24, not {cidr!r}"
        ) from None
    if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED_IPV4):
        return IPv4Network((network.network_address.ipv4_mapped, network.prefixlen - _MAPPED_IPV4.prefixlen))
    return network


def _host_header(request: web.Request) -> str:
    return request.headers.get("Host", "localhost")


def _host_name(header: str) -> str:
    """Returns a Host header without its port, or an empty string if it is malformed."""
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


@functools.lru_cache(maxsize=16)  # every request asks
def _names_loopback(header: str) -> bool:
    return is_loopback(_host_name(header))


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def offers_key(request: web.Request, key: str | None) -> bool:
    """Tells whether a request has a key as a bearer token, or in the header that Anthropic's clients use."""

    def has(header: str, value: str) -> bool:
        offered = request.headers.get(header, "")
        return hmac.compare_digest(offered.encode(errors="replace"), value.encode(errors="replace"))

    return bool(key) and (has("Authorization", f"Bearer {key}") or has("X-Api-Key", f"{key}"))


def _refuse_web_pages(request: web.Request, access: Access) -> None:
    """Refuses a request that a page has made, unless it is the status page fetching its own data."""
    sites = ("none", "same-origin") if access == "page" else ("none",)
    if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") not in sites:
        raise web.HTTPForbidden(text="Requests from web pages are refused")


@dataclass(frozen=True)
class ApiKeys:
    """A server's keys and trusted networks, and the check that every request passes first."""

    api: str | None = field(repr=False)
    admin: str | None = field(default=None, repr=False)  # it opens every route
    trusted_networks: tuple[Network, ...] = ()  # their addresses need no key
    host_names: tuple[str, ...] = ()  # the server's own, in lower case

    def check(self, request: web.Request, access: Access) -> None:
        """Raises unless the request may use a route of this kind."""
        if not self.api and not self.trusted_networks:
            _refuse_web_pages(request, access)
            if not _names_loopback(_host_header(request)):  # a page's own name, rebound to loopback
                raise web.HTTPForbidden(
                    text="Without an API key, the Host header must be localhost or a loopback address"
                )
        if problem := self._missing_key(request, access):
            if not self._is_trusted(request.remote):
                raise Unauthorized(problem)
            self._check_trusted(request, access)
        if request.content_type in _FORM_TYPES:
            raise web.HTTPUnsupportedMediaType(text="Content-Type must be application/json or application/msgpack")

    def _missing_key(self, request: web.Request, access: Access) -> str | None:
        """Says what the request lacks if it does not come from a trusted network."""
        if offers_key(request, self.admin):
            return None
        if self.trusted_networks and not self.api:
            return f"The address {request.remote} is in no --trusted-network of this server"
        needs_admin_key = access == "admin" and bool(self.admin)
        key = self.admin if needs_admin_key else self.api
        if key and access != "open" and not offers_key(request, key):
            name = "admin" if needs_admin_key else "API"
            return f"This request needs the {name} key, sent as 'Authorization: Bearer KEY'"
        return None

    def _is_trusted(self, peer: str | None) -> bool:
        if not peer:
            return False
        address = ip_address(peer)
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return any(address in network for network in self.trusted_networks)

    def _check_trusted(self, request: web.Request, access: Access) -> None:
        """Refuses what a web page could send through a browser on a trusted network."""
        _refuse_web_pages(request, access)
        # Over plain HTTP, the GET of an image has neither Origin nor Sec-Fetch-Site, and /flush_cache takes a GET.
        if access == "admin" and request.headers.get("User-Agent", "").startswith("Mozilla/"):
            raise web.HTTPForbidden(text="A browser needs a key for this route")
        if not self._is_safe_from_rebinding(_host_name(_host_header(request)).removesuffix(".")):
            raise web.HTTPForbidden(
                text="Without a key, the Host header must be an IP address, a private name or the value of --host"
            )

    def _is_safe_from_rebinding(self, host: str) -> bool:
        """Returns whether no stranger can own this name, and so point a page's own site at this server."""
        is_private = "." not in host or host.endswith(_PRIVATE_DOMAINS)
        return bool(host) and (is_private or host in self.host_names or _is_address(host))


KEYS = web.AppKey("keys", ApiKeys)
