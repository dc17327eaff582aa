"""What the routes talk to: the pool and the model on offer, and how they come up."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from devices.device import Inventory
from pipelines.catalog import demo, hub
from pipelines.catalog.identify import identify
from pipelines.catalog.parts import Model, Upscaler
from pipelines.catalog.upscalers import identify_upscaler
from server import children
from server.metrics import Metrics
from server.pool.jobs import QueueFullError
from server.pool.messages import Assignment
from server.pool.plans import plan_workers
from server.pool.pool import Pool
from server.pool.process import Child
from server.settings import Settings, StartupError

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Offer:
    """What requests may ask for."""

    model: Model
    upscaler: Upscaler | None
    settings: Settings


def find_models(settings: Settings) -> Offer:
    path, name = (
        hub.locate(settings.model, hub.MODEL_FOLDERS) if settings.model else (demo.FOLDER, None)
    )
    vae_path, vae_name = hub.locate(settings.vae, hub.VAE_FOLDERS) if settings.vae else (None, None)
    model = identify(path, vae_path)
    model = replace(
        model,
        name=name or model.name,
        own_defaults=None if settings.model else demo.DEFAULTS,
        vae_name=vae_name or model.vae_name,
        prediction=settings.prediction or model.prediction,
        zero_snr=model.zero_snr if settings.zero_snr is None else settings.zero_snr,
    )
    upscaler = identify_upscaler(hub.locate(settings.upscaler)[0]) if settings.upscaler else None
    return Offer(model, upscaler, settings)


async def find_devices() -> Inventory:
    child = Child(children.report_devices)
    try:
        inventory: Inventory | None = await child.receive()
    finally:
        code = await child.end()
    if inventory is None:
        raise StartupError(f"torch crashed while listing the devices (exit code {code})")
    return inventory


async def _in_background(call: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, this lets the process exit in the middle of a download."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.pool = Pool(settings.max_batch, settings.max_queue, self.metrics)
        self.inventory = Inventory([])
        self._offer: Offer | None = None
        self._started = asyncio.Event()
        self._early_requests = 0

    async def start(self) -> None:
        settings = self.settings
        offer = await _in_background(lambda: find_models(settings))
        self.inventory = await find_devices()
        native_size = settings.max_native_size or (None if settings.model else demo.NATIVE_SIZE)
        plans = plan_workers(settings, self.inventory, offer.model, offer.upscaler)
        for plan in plans:
            seats = ", ".join(f"{name} on {device.name}" for name, device in plan.placement.items())
            log.info("Worker %d: %s", plan.index, seats)
        assign = partial(
            Assignment,
            model=offer.model,
            upscaler=offer.upscaler,
            precision=settings.precision,
            tuned=settings.tuned,
            max_native_size=native_size,
            log_level=settings.log_level,
        )
        await self.pool.start([assign(plan) for plan in plans])
        prediction = next(worker.prediction for worker in self.pool.workers if worker.prediction)
        self._offer = replace(offer, model=replace(offer.model, prediction=prediction))
        self._started.set()

    async def offer(self) -> Offer:
        """Requests that arrive while the model loads wait here, within the queue's bound."""
        if self._offer is None:
            if self._early_requests >= self.settings.max_queue:
                raise QueueFullError
            self._early_requests += 1
            try:
                await self._started.wait()
            finally:
                self._early_requests -= 1
        assert self._offer is not None
        return self._offer
