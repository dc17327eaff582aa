"""Runs the server: the port opens first, and the model loads behind it."""

import asyncio
import signal
import socket

import uvicorn

from pipelines.catalog import demo
from server.api.app import create_app
from server.service import Service
from server.settings import Settings, StartupError

_GRACE_SECONDS = 25  # for requests under way; Kubernetes allows 30 by default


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


async def serve(settings: Settings) -> None:
    listener = _listen(settings.host, settings.port)
    service = Service(settings)
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    http = uvicorn.Server(config)
    # uvicorn sends the signal again when it is done, which must not cut our own clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, http.handle_exit)
    answering = asyncio.create_task(http.serve([listener]))
    starting = asyncio.create_task(service.start())
    try:
        await asyncio.wait([answering, starting], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            print(_greeting(starting.result().settings, listener.getsockname()[1]), flush=True)
        await asyncio.shield(answering)
    finally:
        starting.cancel()
        http.should_exit = True
        await asyncio.gather(service.pool.stop(), starting, answering, return_exceptions=True)
