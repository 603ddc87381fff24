"""Token authentication, Host and Origin checks, and the content security policy."""

import secrets
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BASE_MAP_HOST = "https://tile.openstreetmap.org"
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    f"img-src 'self' data: blob: {BASE_MAP_HOST}; frame-ancestors 'self'"
)


@dataclass
class AccessTokens:
    session_token: str = field(default_factory=secrets.token_urlsafe)
    single_use_token: str = field(default_factory=secrets.token_urlsafe)
    """The token in the browser's command line, which other users of the machine can read."""

    def is_session_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), self.session_token.encode())

    def authenticate_token(self, token: str) -> bool:
        """Return whether `token` is valid. The single-use token is invalidated by its first use."""
        if secrets.compare_digest(token.encode(), self.single_use_token.encode()):
            self.single_use_token = secrets.token_urlsafe()
            return True
        return self.is_session_token(token)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, access_tokens: AccessTokens) -> None:
        self._app = app
        self._access_tokens = access_tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        connection = HTTPConnection(scope)
        host = connection.headers.get("host", "")
        hostname, _, port = host.partition(":")
        # Browsers send a cookie to every port of a host, so only the Origin header identifies another port.
        is_same_origin = (
            hostname in _LOOPBACK_HOSTS and connection.headers.get("origin", f"http://{host}") == f"http://{host}"
        )
        if not is_same_origin or not (port or "80").isdecimal():
            return await _reject_request(
                403, "The Host or Origin header does not match this server.", scope, receive, send
            )
        cookie_name = f"gmb_token_{scope['server'][1]}"
        has_query_token = self._access_tokens.authenticate_token(connection.query_params.get("token", ""))
        if not has_query_token and not self._access_tokens.is_session_token(connection.cookies.get(cookie_name, "")):
            return await _reject_request(
                401, "Open the URL that gmb app printed, including its token.", scope, receive, send
            )

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["content-security-policy"] = _CONTENT_SECURITY_POLICY
                if has_query_token:
                    headers.append(
                        "set-cookie",
                        f"{cookie_name}={self._access_tokens.session_token}; Path=/; HttpOnly; SameSite=Strict",
                    )
            await send(message)

        return await self._app(scope, receive, send_with_headers)


async def _reject_request(status_code: int, reason: str, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})  # HTTP 403, as the handshake is incomplete
    else:
        await PlainTextResponse(reason, status_code)(scope, receive, send)
