"""Who may use the server: the API key, and the checks that keep out web pages.

A browser lets any page send a POST to a local port, and tells the server that page's `Origin`. A
page can also point its own domain at this machine. It is then the same origin, but `Host` shows it.
"""

import dataclasses
import fnmatch
import hmac
import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from infer.server.errors import ApiError


@dataclasses.dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: tuple[str, ...] = ()  # Patterns for further names of this server, in lower case.
    origins: tuple[str, ...] = ()  # The web pages that may call it, in lower case, or "*".

    def check(self, scope: Scope) -> None:
        """Raises an `ApiError` unless the request is allowed."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._allows_host(host):
            raise ApiError(403, f"the host {host[:100]!r} is not among --allowed_hosts")
        origin = headers.get("origin", "").lower()
        is_foreign = origin and origin.partition("://")[2] != host
        if is_foreign and not {origin, "*"} & {*self.origins}:
            raise ApiError(403, f"the origin {origin[:100]!r} is not among --allowed_origins")
        if self.api_key is not None and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
            keys = (
                key * (scheme.lower() == b"bearer"),
                headers.get("x-api-key", "").encode("latin-1"),
            )
            if not any(hmac.compare_digest(each.strip(), self.api_key.encode()) for each in keys):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Adds the headers with which a browser lets the allowed pages read their replies."""
        if not self.origins:
            return app
        return CORSMiddleware(app, self.origins, ("GET", "POST"), ("*",))

    def _allows_host(self, host: str) -> bool:
        if self.api_key is not None and not self.hosts:  # A page does not have the key.
            return True
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        own = "", "localhost", "*.localhost", socket.gethostname().lower(), *self.hosts
        return _is_address(name) or any(fnmatch.fnmatchcase(name.rstrip("."), x) for x in own)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
