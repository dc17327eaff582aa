"""The routes that say how the server is: probes, metrics and devices."""

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from server.api.handling import Route, service_of
from server.api.responses import as_json

router = APIRouter(tags=["status"], route_class=Route)


class Seat(BaseModel):
    worker: int
    component: str


class DeviceStatus(BaseModel):
    name: str = Field(examples=["cuda:0"])
    description: str
    memory: int = Field(description="In bytes.")
    software: bool = Field(description="Its driver computes on the processor.")
    components: list[Seat]


class WorkerStatus(BaseModel):
    id: int
    pid: int | None
    state: str = Field(description="loading, ready, idle (unloaded), failed, or unfit (too small).")
    error: str | None = Field(description="Why it cannot start.")
    device: str
    model: str
    family: str
    prediction: str | None
    placement: dict[str, str] = Field(examples=[{"vae": "cpu", "diffusion": "cuda:0+cuda:1"}])
    weights: dict[str, str] = Field(description="By component: device, ram or disk.")
    precision: dict[str, dict[str, str]] = Field(description="By device.")
    kernels: dict[str, dict[str, str]] = Field(description="By device: on, or off and why.")
    stages: dict[str, dict[str, str]] = Field(description="Their dtype, attention and convolution.")
    fallbacks: dict[str, dict[str, int]] = Field(description="What a back end left to the host.")
    memory: dict[str, int | None] = Field(description="By device: the bytes that it holds.")
    threads: int
    jobs: int
    restarts: int


class Status(BaseModel):
    devices: list[DeviceStatus]
    unavailable: dict[str, str] = Field(description="Back ends with no device, and why.")
    workers: list[WorkerStatus]
    upscaler: str | None
    queued: int = Field(description="Pictures that wait for a worker.")


@router.get("/devices", response_model=Status)
async def devices(request: Request) -> Response:
    """The machine's devices, best first, and what sits on each."""
    service = service_of(request)
    workers = [
        WorkerStatus(
            id=worker.worker_config.plan.index,
            pid=worker.child.pid if worker.child else None,
            state=worker.state,
            error=worker.error,
            device=worker.worker_config.plan.full_name(worker.worker_config.plan.device.name),
            model=worker.worker_config.model.name,
            family=worker.worker_config.model.family.name,
            prediction=worker.prediction,
            placement={
                part: "+".join(
                    worker.worker_config.plan.full_name(device.name) for device in seat.devices
                )
                for part, seat in worker.worker_config.plan.placements.items()
            },
            weights={
                part: seat.residency for part, seat in worker.worker_config.plan.placements.items()
            },
            precision=worker.diagnostics.precision,
            kernels=worker.diagnostics.kernels,
            stages=worker.diagnostics.stages,
            fallbacks=worker.diagnostics.fallbacks,
            memory=worker.memory,
            threads=worker.worker_config.plan.threads,
            jobs=len(worker.jobs),
            restarts=worker.restarts,
        )
        for worker in service.pool.workers
    ]
    found = [
        DeviceStatus(
            name=device.name,
            description=device.description,
            memory=device.memory,
            software=device.software,
            components=[
                Seat(worker=worker.id, component=part)
                for worker in workers
                for part, names in worker.placement.items()
                if device.name in names.split("+") and worker.state != "idle"
            ],
        )
        for device in service.inventory.devices
    ]
    upscaler = service.pool.workers[0].worker_config.upscaler if workers else None
    status = Status(
        devices=found,
        unavailable=service.inventory.unavailable,
        workers=workers,
        queued=len(service.pool.queue),
        upscaler=upscaler.name if upscaler else None,
    )
    return as_json(status.model_dump())


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """Answers as long as the server runs, also while the model loads."""
    return {"status": "ok"}


@router.get("/readyz", responses={503: {"description": "No worker is ready"}})
async def readyz(request: Request) -> dict[str, str]:
    """Succeeds when at least one worker takes jobs, also while it changes its model."""
    if (pool := service_of(request).pool).closed:
        raise HTTPException(503, "the server is stopping")
    if not pool.takes_jobs:
        raise HTTPException(503, "no worker is ready")
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    registry = service_of(request).metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
