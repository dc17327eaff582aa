"""What every request passes first: its id, its origin and its key."""

import base64
import hashlib
import re
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.errors import error_response
from server.config.settings import Settings
from server.logs import REQUEST_ID
from server.requests import Caller

_OPEN = re.compile(r"/(healthz|readyz|metrics|page/.*)?")
_USABLE_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
# With this a browser asks for the key itself, and then sends it for the page.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="latentd", charset="UTF-8"'}


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _offered(authorization: str) -> list[bytes]:
    """A basic credential is a key as `user:password`, or else by its password."""
    scheme, _, given = authorization.partition(" ")
    key = given.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            key = base64.b64decode(key, validate=True)
            return [each for each in (key, key.partition(b":")[2]) if each.strip(b":")]
    return [key] if key else []


class AuthMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._origins = app, settings.cors_origins
        # Digests are compared, so the time that it takes tells nothing of a key.
        self._keys = {_digest(key.encode()) for key in settings.api_keys}

    def _caller(self, scope: Scope, headers: Headers) -> Caller | None:
        offered = map(_digest, _offered(headers.get("authorization", "")))
        if key := next((each for each in offered if each in self._keys or not self._keys), None):
            return Caller(key, has_key=True)
        return None if self._keys else Caller((scope.get("client") or [""])[0], has_key=False)

    def _is_foreign(self, headers: Headers) -> bool:
        """A browser lets any site send a plain POST, with the key that it remembers."""
        origin = headers.get("origin")
        if origin is None or {origin, "*"} & set(self._origins):
            return False
        with suppress(ValueError):
            same_host = urlsplit(origin).netloc == headers.get("host")
            return not same_host and headers.get("sec-fetch-site") != "same-origin"
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, path, app = Headers(scope=scope), scope["path"], self._app
        given = headers.get("x-request-id", "")
        REQUEST_ID.set(request_id := given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            await send(message)

        scope["caller"] = self._caller(scope, headers)
        if scope["method"] != "OPTIONS" and not _OPEN.fullmatch(path):
            if self._is_foreign(headers):
                app = error_response(path, HTTPException(403, "that origin is not in cors_origins"))
            elif scope["caller"] is None:
                app = error_response(
                    path, HTTPException(401, "a valid API key is needed", _CHALLENGE)
                )
        await app(scope, receive, send_with_id)
