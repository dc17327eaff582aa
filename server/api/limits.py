"""Bounds what all open requests hold together: connections, bodies and replies."""

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from server.api.connections import connection_limit
from server.api.errors import error_response, log_refusal
from server.api.reply_sender import ReplySender
from server.byte_budget import ByteBudget, Share
from server.config.settings import Settings
from server.errors import QueueFullError
from server.requests import GenerationRequest

_PROBES = ("/healthz", "/readyz", "/metrics")
_BUSY_FRACTION = 0.9  # the other connections are kept for probes, and for saying no
_REPLY_FILES_FACTOR = 8  # the replies that wait in files, as a multiple of `max_total_reply_mb`


class LimitsMiddleware:
    """Gives each request its shares of the totals, and takes them back once its reply is sent."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._bodies = ByteBudget(settings.max_total_body_mb)
        self._replies = ByteBudget(settings.max_total_reply_mb)
        self._reply_files = ByteBudget(settings.max_total_reply_mb * _REPLY_FILES_FACTOR)
        self._folder = settings.state_folder
        self._max_open = int(connection_limit(settings) * _BUSY_FRACTION)
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            await self._app(scope, receive, send)
            return
        if self._open >= self._max_open:
            error = QueueFullError(
                "too many requests are open (max_connections); try again shortly"
            )
            log_refusal(scope["path"], error)
            await error_response(scope["path"], error)(scope, receive, send)
            return
        body = scope["body_share"] = Share(self._bodies)
        reply = scope["reply_share"] = Share(self._replies)
        sender = ReplySender(send, reply, Share(self._reply_files), self._folder)
        self._open += 1
        try:
            await self._app(scope, receive, sender)
            body.release()
            reply.release()
            await sender.send_file()
        finally:
            sender.close()
            self._open -= 1
            body.release()
            reply.release()


def hold_body(request: Request, size: int) -> None:
    """Count `size` bytes of a request's body in the total, or raise `QueueFullError`."""
    share: Share = request.scope["body_share"]
    if not share.fits(size):
        share.release()  # at once, or other uploads would be refused for this one's sake
        raise QueueFullError(
            "the server holds too many uploads (max_total_body_mb); try again shortly"
        )
    share.hold(size)


async def hold_reply(request: Request, size: int) -> None:
    """Wait until the total has room for a reply of `size` bytes. Call this before building it."""
    share: Share = request.scope["reply_share"]
    await share.wait_and_hold(size)


async def hold_images(request: Request, run: GenerationRequest) -> None:
    """Wait for room to send the images of a request that has ended."""
    await hold_reply(request, sum(len(result.image.data) for _, result in run.results))
