"""What the routes talk to: the pool and the models on offer, and how they come up."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from devices import host
from devices.device import DeviceInventory
from pipelines.checkpoints import demo
from pipelines.errors import ModelError
from pipelines.tasks import LANCZOS, CacheLimits, UpscaleTask
from server.config.settings import Settings
from server.errors import QueueFullError, StartupError, TaskError
from server.ipc.messages import WorkerConfig
from server.jobs.manager import JobManager
from server.jobs.store.factory import open_store
from server.metrics import Metrics
from server.planning.export import as_toml
from server.planning.planner import WorkerPlan, plan_workers
from server.pool.discovery import find_devices
from server.pool.pool import Pool, PoolConfig
from server.pool.tasks import ModelPlan
from server.registry.model_registry import ModelRegistry, RegistryEntry
from server.registry.served_model import ServedModel, with_tokenizer

log = logging.getLogger(__name__)
T = TypeVar("T")

_NODES_JOIN_WITHIN = 600  # seconds
_NOTHING = UpscaleTask(
    image=np.zeros((1, 1, 3), np.uint8), upscaler=LANCZOS, repeats=1, width=1, height=1
)


def plan_for(served: ServedModel, inventory: DeviceInventory) -> list[WorkerPlan]:
    threads = served.settings.threads or host.thread_quota()
    return plan_workers(
        served.settings, inventory, served.model, served.upscaler, threads, served.aux_memory()
    )


def _with_recipe(served: ServedModel, inventory: DeviceInventory) -> ServedModel:
    served = with_tokenizer(served)
    settings, model, plans = served.settings, served.model, plan_for(served, inventory)
    log.info(
        "%s is %s (latent scale %g)", model.name, model.family.label, model.family.latent_scale
    )
    log.info("The plan, as settings that can be kept:\n%s", as_toml(plans, settings))
    assign = partial(
        WorkerConfig,
        model=model,
        fingerprints=served.fingerprints,
        upscaler=served.upscaler,
        precision=settings.precision,
        tuned=settings.tuned,
        lora_mode=settings.lora_mode,
        caches=CacheLimits(settings.lora_cache_mb * 2**20, settings.max_controlnets),
        max_native_size=settings.max_native_size
        or (demo.NATIVE_SIZE * settings.serves_demo or None),
        logs=settings.logs,
        hang_seconds=settings.hang_seconds,
        ray_address=settings.ray_address,
        max_batch=settings.max_batch,
        low_memory=settings.low_memory,
        warmup_sizes=settings.sizes_to_warm,
    )
    return replace(served, model_plan=ModelPlan([assign(plan) for plan in plans]))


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
        rules = PoolConfig(
            settings.max_batch, settings.max_queue, settings.model_turn, settings.idle_unload
        )
        self.pool = Pool(rules, self.metrics)
        self.job_manager = JobManager(open_store(settings), self.pool, settings, self.metrics)
        self.inventory = DeviceInventory([])
        self._catalogue: ModelRegistry | None = None
        self._planned: dict[str, tuple[RegistryEntry, ServedModel]] = {}  # by name
        self._planning = threading.Lock()
        self._started = asyncio.Event()
        self._early_requests = 0

    async def start(self) -> ServedModel:
        """Returns the default model's offer, once a worker has loaded it."""
        self._catalogue = await _in_background(lambda: ModelRegistry(self.settings))
        self.inventory = await find_devices(self.settings, _NODES_JOIN_WITHIN)
        for device in self.inventory.devices:
            self.metrics.device_memory.labels(device.name).set(device.memory)
        served = self._plan(self._catalogue.default)
        await self.pool.start(served.model_plan)
        self._started.set()
        return served

    async def drain(self, hurry: asyncio.Event) -> None:
        """Take nothing new, and finish what was accepted for as long as the settings allow."""
        self.pool.closed, deadline = True, time.monotonic() + self.settings.drain_seconds
        while (
            (self.pool.jobs or self.job_manager.held)
            and time.monotonic() < deadline
            and not hurry.is_set()
        ):
            await asyncio.sleep(0.05)
        left = self.pool.jobs
        await self.job_manager.hand_over()
        for job in left:
            job.fail("unavailable", "the server is stopping")
        self._started.set()

    async def registry(self) -> ModelRegistry:
        """Requests that arrive before the first model has loaded wait here, within a bound."""
        if not self._started.is_set():
            if self._early_requests >= self.settings.max_queue:
                raise QueueFullError
            self._early_requests += 1
            try:
                await self._started.wait()
            finally:
                self._early_requests -= 1
        if self._catalogue is None or not self._planned:
            raise TaskError("unavailable", "the server is stopping")
        return self._catalogue

    async def listing(self) -> list[RegistryEntry]:
        return await asyncio.to_thread(list, (await self.registry()).listing())

    def _plan(self, listed: RegistryEntry) -> ServedModel:
        with self._planning:
            if self._planned.get(listed.name, (None,))[0] is not listed:
                assert listed.served is not None
                self._planned[listed.name] = listed, _with_recipe(listed.served, self.inventory)
            return self._planned[listed.name][1]

    async def find(self, name: str | None) -> RegistryEntry:
        registry = await self.registry()
        try:
            return await asyncio.to_thread(registry.find, name)
        except ModelError as error:
            raise TaskError("bad_input", str(error), "model") from error

    async def served_model(self, name: str | None = None) -> ServedModel:
        listed = await self.find(name)
        try:
            known, served = self._planned.get(listed.name, (None, None))
            if known is not listed or served is None:
                served = await asyncio.to_thread(self._plan, listed)
        except ModelError as error:
            raise TaskError("unavailable", f"{listed.name} cannot be used: {error}") from error
        except StartupError as error:
            raise TaskError("out_of_memory", str(error)) from error
        if served.model.prediction is None and served.model.family.probes_prediction:
            if served.model_plan.prediction is None:  # its default size waits for a worker's probe
                await self.pool.submit(served.model_plan, [_NOTHING], any_model=False)[0].outcome
            return replace(
                served, model=replace(served.model, prediction=served.model_plan.prediction)
            )
        return served
