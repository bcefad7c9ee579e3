"""Decides who may ask: the API key, and what keeps other sites' pages from using the server."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web

from zoo.base.errors import ZooError
from zoo.serve.errors import ApiError

_AUTHORITY = r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::[0-9]{1,5})?"  # It captures the host.


@dataclass(frozen=True)
class Access:
    api_keys: Collection[str] = ()
    origins: Collection[str] = ()  # whose pages may call the server; "*" is any

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str):
            raise TypeError("api_keys takes a list: each letter of a string would be a key.")
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_keys):
            raise ZooError("--api-key must be one or more visible ASCII characters, with no space.")
        for origin in self.origins:
            if origin != "*" and not re.fullmatch(rf"[a-z][a-z0-9+.-]*://{_AUTHORITY}", origin):
                raise ZooError(
                    f"--allow-origin takes a scheme and a host, as in http://localhost:3000, or *; "
                    f"not {origin!r}."
                )

    def check_host(self, request: web.Request) -> None:
        """A site can point its own name at this machine, and would then count as this origin.

        No site can do that with an address, nor with a name that public DNS does not give out, such
        as host.docker.internal. Nor would it have a key.
        """
        host = request.headers.get("Host", "localhost").lower()
        found = re.fullmatch(_AUTHORITY, host)
        if (found and _is_private_name(found[1])) or self._has_key(request):
            return
        if not any(origin.partition("://")[2] == host for origin in self.origins):
            raise ApiError(
                f"this server is for its own machine, and does not answer to the name {host!r}. "
                "Use localhost; behind a proxy, give the proxy's address with --allow-origin.",
                code="host_not_allowed",
                status=403,
            )

    def check_origin(self, request: web.Request) -> None:
        """A browser sends a form or a simple request without asking first, but names its origin."""
        origin = request.headers.get("Origin")
        if origin is None or self.allows(origin):
            return
        # Behind a proxy that changes the Host, only the browser knows. It says so over HTTPS and on
        # localhost, where no other site can pose as this one, and no page can forge the header.
        if request.headers.get("Sec-Fetch-Site") == "same-origin":
            return
        if origin.partition("://")[2] != request.headers.get("Host"):
            raise ApiError(
                f"pages from {origin!r} may not use this server. If that is your own site or "
                "proxy, start the server with --allow-origin and that address.",
                code="origin_not_allowed",
                status=403,
            )

    def check_key(self, request: web.Request) -> None:
        if self.api_keys and not self._has_key(request):
            raise ApiError(
                "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                status=401,
            )

    def identify(self, request: web.Request) -> bytes:
        """A client is its bearer token. Where any token will do, its address counts too."""
        address = "" if self.api_keys else request.remote
        return _digest(f"{address} {_bearer_token(request)}")

    def _has_key(self, request: web.Request) -> bool:
        given = _digest(_bearer_token(request))
        return sum(hmac.compare_digest(given, _digest(key)) for key in self.api_keys) > 0

    def allows(self, origin: str) -> bool:
        return "*" in self.origins or origin in self.origins

    def cross_origin_headers(self, request: web.Request) -> dict[str, str]:
        origin = request.headers.get("Origin", "")
        if not origin or not self.allows(origin):
            return {}
        headers = {"Access-Control-Allow-Origin": origin if origin in self.origins else "*"}
        if request.method == "OPTIONS":
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Allow-Headers"] = ", ".join(
                re.findall(r"[A-Za-z0-9_-]+", asked)
            )
        return headers | {"Vary": "Origin"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _is_private_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return is_loopback(host) or host.endswith(".internal")
    return True


def _bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> bytes:
    """Of one length, so that the time of a comparison tells nothing."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
