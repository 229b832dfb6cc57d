"""The HTTP routes. They run beside the analyzer's thread, and read only its records, snapshots and counters."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response, Security
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field

from .._access import Door
from ..service.analyzer import Analyzer
from ..service.grpc_service import Service
from ..store.records import Records
from ..store.store import StoreError
from ._metrics import Metrics
from ._page_routes import page_routes
from ._parameters import KeepKeysQuoted, problem
from ._plan_routes import plan_routes
from ._rank_routes import rank_routes
from ._record_routes import record_routes
from ._time_routes import time_routes


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"
    database: Literal["ok", "behind"] = Field(description="diagnosis goes on while it is behind")


def make_app(
    analyzer: Analyzer, service: Service, records: Records, door: Door, collectors: Iterable[Collector] = ()
) -> FastAPI:
    app = FastAPI(title="ccld", version=version("ccld"), redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    app.add_middleware(KeepKeysQuoted)
    # Only for the schema, and the button in /docs. The gate does the checking.
    guarded = APIRouter(
        dependencies=[Security(HTTPBearer(auto_error=False))] if door.token else [],
        responses=problem(401, "No readers' token.")
        | problem(403, "No reader's certificate, another user, or a foreign Host."),
    )
    registry = CollectorRegistry()
    for collector in (Metrics(analyzer, service), *collectors):
        registry.register(collector)
    ProcessCollector(registry=registry)

    @app.exception_handler(StoreError)
    async def store_failed(_: Request, error: StoreError) -> JSONResponse:
        return JSONResponse({"detail": f"The database failed: {error}"}, 503)

    @app.get("/healthz", responses=problem(503, "Reviews have stopped."))
    async def health() -> Health:  # not in the pool of threads, which a database that hangs can fill
        """Whether jobs are being reviewed."""
        if gap_s := service.stuck_s:
            raise HTTPException(503, f"No job has been reviewed for {gap_s:.0f} s.")
        return Health()

    @app.get("/readyz", responses=problem(503, "It is starting, or reviews have stopped."))
    async def readiness() -> Readiness:
        """Whether agents can connect, and jobs are being reviewed."""
        if not analyzer.reviews:  # they begin once gRPC listens
            raise HTTPException(503, "The analyzer is starting.")
        await health()
        return Readiness(database="behind" if records.behind else "ok")

    @guarded.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    guarded.include_router(record_routes(records))
    guarded.include_router(rank_routes(analyzer, records))
    guarded.include_router(plan_routes(analyzer, records))
    guarded.include_router(time_routes(analyzer, records))
    app.include_router(guarded)
    app.include_router(page_routes())
    return app
