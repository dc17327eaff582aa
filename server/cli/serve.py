"""Runs the server: the port opens first, and the model loads behind it."""

import asyncio
import logging
import signal
import socket
from contextlib import nullcontext
from ipaddress import ip_address
from typing import Any

import uvicorn

from pipelines.checkpoints import demo
from server.api.app import create_app
from server.config.settings import Settings
from server.errors import StartupError
from server.jobs.service import JobService

log = logging.getLogger(__name__)

_LAST_REPLIES_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from error
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _greeting(settings: Settings, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    prompt = "a red circle" if settings.serves_demo else "a lighthouse at dusk"
    lines = [
        f"latentd is ready at {url} (a page to draw on; the API reference is at {url}/docs). Try:",
        f"""  curl {url}/txt2img -H 'Accept: image/png' -d '{{"prompt": "{prompt}"}}' -o out.png""",
    ]
    if settings.serves_demo:
        lines += [
            f"This is the demo, {demo.DESCRIPTION}.",
            "For a real model, name a file, a diffusers folder or a hub id:",
            "  latentd serve --model path/to/model.safetensors",
        ]
    return "\n".join(lines)


class _Http(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # it would close the port at once


async def _come_up(service: JobService, port: int) -> None:
    greeting = _greeting((await service.start()).settings, port)
    if service.settings.logs.as_json:
        log.info(greeting.partition(" (")[0])
    else:
        print(greeting, flush=True)
    await service.sweep_jobs_forever()


async def serve(settings: Settings) -> None:
    listener = _listen(settings.host, settings.port)
    service = JobService(settings)
    if not settings.api_keys and not ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach %s may use this server; see --api-keys", settings.host)
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_REPLIES_SECONDS,
    )
    http, stop, hurry = _Http(config), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: (hurry if stop.is_set() else stop).set()
        )
    answering = asyncio.create_task(http.serve([listener]))
    running, stopping = (
        asyncio.create_task(each)
        for each in (_come_up(service, listener.getsockname()[1]), stop.wait())
    )
    try:
        await asyncio.wait([answering, running, stopping], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        running.cancel()
        await service.drain(hurry)
    finally:
        running.cancel()
        http.should_exit = True
        await asyncio.gather(service.pool.stop(), running, answering, return_exceptions=True)
