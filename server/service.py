"""What the routes talk to: the pool and the model on offer, and how they come up."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from devices import host
from devices.device import Inventory
from pipelines.catalog import demo
from pipelines.catalog.tasks import Caches
from server.metrics import Metrics
from server.offers import Offer, find_models
from server.pool.finding import find_devices
from server.pool.jobs import QueueFullError
from server.pool.messages import Assignment
from server.pool.plans import WorkerPlan, plan_workers
from server.pool.pool import Pool
from server.pool.written import as_toml
from server.settings import Settings

log = logging.getLogger(__name__)
T = TypeVar("T")


def plan_for(offer: Offer, inventory: Inventory) -> list[WorkerPlan]:
    threads = offer.settings.threads or host.thread_quota()
    return plan_workers(
        offer.settings, inventory, offer.model, offer.upscaler, threads, offer.later_needs()
    )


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
        native_size = settings.max_native_size or (
            demo.NATIVE_SIZE if settings.serves_demo else None
        )
        plans = plan_for(offer, self.inventory)
        model = offer.model
        log.info(
            "%s is %s (latent scale %g)", model.name, model.family.label, model.family.latent_scale
        )
        log.info("The plan, as settings that can be kept:\n%s", as_toml(plans, settings))
        assign = partial(
            Assignment,
            model=offer.model,
            upscaler=offer.upscaler,
            precision=settings.precision,
            tuned=settings.tuned,
            lora_mode=settings.lora_mode,
            caches=Caches(settings.lora_cache_mb * 2**20, settings.max_controlnets),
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
