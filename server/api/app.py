"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from pipelines.catalog import demo
from server import VERSION
from server.api import pictures, status
from server.api.problems import problem_response
from server.service import Service


async def _as_problem(request: Request, error: Exception) -> Response:
    return problem_response(error)


def create_app(service: Service) -> FastAPI:
    description = "Image generation on a pool of devices."
    if service.settings.model is None:
        description += f" This server runs the demo, {demo.DESCRIPTION}."
    app = FastAPI(
        title="latentd",
        version=VERSION,
        description=description,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={HTTPException: _as_problem, Exception: _as_problem},
    )
    app.state.service = service
    app.include_router(pictures.router)
    app.include_router(status.router)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    return app
