"""The FastAPI application: the health checks, /metrics, the REST routes and the status page."""

from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response, Security
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from pydantic import BaseModel, Field

from ..access import AccessPolicy
from ..store.errors import StoreError
from .metrics.collector import Metrics
from .routes.parameters import KeepKeysQuoted, problem
from .routes.plans import plan_routes
from .routes.ranks import rank_routes
from .routes.records import record_routes
from .routes.status_page import page_routes
from .routes.time_report import time_routes
from .sources import Sources


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"
    database: Literal["ok", "behind"] = Field(description="diagnosis continues while the database is behind")


def make_app(sources: Sources, policy: AccessPolicy) -> FastAPI:
    app = FastAPI(title="ccld", version=version("ccld"), redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    app.add_middleware(KeepKeysQuoted)
    # This only describes authentication, for OpenAPI and the button in /docs. `Gate` enforces it.
    guarded = APIRouter(
        dependencies=[Security(HTTPBearer(auto_error=False))] if policy.token else [],
        responses=problem(401, "The readers' token is missing or wrong.")
        | problem(403, "The certificate, the user or the Host header was refused."),
    )
    registry = CollectorRegistry()
    for collector in (Metrics(sources.snapshots), *sources.collectors):
        registry.register(collector)
    ProcessCollector(registry=registry)

    @app.exception_handler(StoreError)
    async def store_failed(_: Request, error: StoreError) -> JSONResponse:
        return JSONResponse({"detail": f"The database failed: {error}"}, 503)

    @app.get("/healthz", responses=problem(503, "Reviews have stopped."))
    async def health() -> Health:  # async, because a hung database can fill the thread pool
        """Check that jobs are being reviewed."""
        if gap_s := sources.stuck_s():
            raise HTTPException(503, f"No job has been reviewed for {gap_s:.0f} s.")
        return Health()

    @app.get("/readyz", responses=problem(503, "The analyzer is starting, or reviews have stopped."))
    async def readiness() -> Readiness:
        """Check that agents can connect, and that jobs are being reviewed."""
        if not sources.started():
            raise HTTPException(503, "The analyzer is starting.")
        await health()
        return Readiness(database="behind" if sources.records.behind else "ok")

    @guarded.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Get the metrics in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for routes in (record_routes(sources.records), rank_routes(sources), plan_routes(sources), time_routes(sources)):
        guarded.include_router(routes)
    app.include_router(guarded)
    app.include_router(page_routes())
    return app
