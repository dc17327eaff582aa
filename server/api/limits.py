"""Bounds what all open requests hold together: connections, bodies and replies."""

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.connections import connection_limit
from server.api.errors import error_response, log_refusal
from server.byte_budget import ByteBudget, Share
from server.config.settings import Settings
from server.errors import QueueFullError

_PROBES = ("/healthz", "/readyz", "/metrics")
_BUSY_FRACTION = 0.9  # the other connections are kept for probes, and for saying no
_PIECE_BYTES = 64 * 2**10


class LimitsMiddleware:
    """Gives each request its shares of the totals, and takes them back once its reply is sent."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._bodies = ByteBudget(settings.max_total_body_mb)
        self._replies = ByteBudget(settings.max_total_reply_mb)
        self._max_open = int(connection_limit(settings) * _BUSY_FRACTION)
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            await self._app(scope, receive, send)
            return
        if self._open >= self._max_open:
            error = QueueFullError("too many requests are open; try again shortly")
            log_refusal(scope["path"], error)
            await error_response(scope["path"], error)(scope, receive, send)
            return
        body = scope["body_share"] = Share(self._bodies)
        reply = scope["reply_share"] = Share(self._replies)
        self._open += 1
        try:
            await self._app(scope, receive, _in_pieces(send))
        finally:
            self._open -= 1
            body.release()
            reply.release()


def hold_body(request: Request, size: int) -> None:
    """Count `size` bytes of a request's body in the total, or raise `QueueFullError`."""
    share: Share = request.scope["body_share"]
    if not share.fits(size):
        share.release()  # at once, or other uploads would be refused for this one's sake
        raise QueueFullError("the server holds too many uploads; try again shortly")
    share.hold(size)


async def hold_reply(request: Request, size: int) -> None:
    """Wait until the total has room for a reply of `size` bytes. Call this before building it."""
    share: Share = request.scope["reply_share"]
    await share.wait_and_hold(size)


def _in_pieces(send: Send) -> Send:
    """Return a `send` that passes on a long body only as fast as the client reads it.

    Otherwise the connection would buffer a copy of it, which no share counts.
    """

    async def send_pieces(message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= _PIECE_BYTES:
            await send(message)
            return
        for start in range(0, len(body), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            has_more = end < len(body) or message.get("more_body", False)
            await send({**message, "body": body[start:end], "more_body": has_more})

    return send_pieces
