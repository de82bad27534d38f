"""Lets a request through only if it has the token and comes from our own page."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 256 << 10
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # The address holds the token.
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


class Guard:
    """The token is the first part of every path, so the page's relative links all carry it."""

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token, self._is_open = app, token.encode(), not is_loopback(host)
        self._names = {host.lower(), socket.gethostname().lower()} if self._is_open else set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        refusal = self._refusal(scope)
        app = PlainTextResponse(refusal[1], refusal[0]) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        host, length = headers.get("host", ""), headers.get("content-length", "")
        if not self._is_ours(host):
            return 403, "This server has another name. Use the address that macs-deploy printed."
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return 403, "Requests from other pages are refused."
        given = scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        if not hmac.compare_digest(given, self._token):
            return 403, "This address lacks its token. Use the one that macs-deploy printed."
        # The server holds a body to its stated length, so that one number is enough to check.
        if "transfer-encoding" in headers:
            return 411, "A request must state its length."
        if length and int(length) > MAX_BODY_BYTES:
            return 413, f"A request may have at most {MAX_BODY_BYTES:,} bytes."
        return None

    def _is_ours(self, host: str) -> bool:
        """Any port will do, since a tunnel may change it. Another site can point a name of its own
        at this machine, but it cannot pose as a plain IP address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if is_loopback(name) or name in self._names:
                return True
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return self._is_open


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
