"""The HTTP routes. Lists come from the store, so whatever they show survives the analyzer."""

from importlib.metadata import version
from typing import Annotated, Literal

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from pydantic import BaseModel

from .._analyzer import Analyzer
from .._report import Diagnosis, JobSummary
from ..store._store import Store, StoreError
from ._metrics import Metrics

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items to return.")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The previous page's `next`.")]
Key = Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]*$")]
AttemptNumber = Annotated[int | None, Query(ge=0, lt=2**31)]


class JobPage(BaseModel):
    jobs: list[JobSummary]
    next: str | None


class DiagnosisPage(BaseModel):
    diagnoses: list[Diagnosis]
    next: str | None


def make_app(analyzer: Analyzer, store: Store) -> FastAPI:
    app = FastAPI(title="ccld", version=version("ccld"), redoc_url=None)
    registry = CollectorRegistry()
    registry.register(Metrics(analyzer))
    ProcessCollector(registry=registry)

    @app.exception_handler(StoreError)
    async def store_failed(_: Request, error: StoreError) -> JSONResponse:
        return JSONResponse({"detail": f"The database failed: {error}"}, 503)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """Answers while the analyzer's event loop does."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:  # on the event loop, which owns the analyzer's memory
        """Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/jobs")
    def jobs(
        job: Key = None,
        state: Literal["running", "silent", "ended"] | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> JobPage:
        """One item for each attempt, newest first."""
        items, after = store.jobs({"job": job, "state": state}, limit, int(cursor) if cursor else None)
        return JobPage(jobs=items, next=str(after) if after else None)

    @app.get("/v1/diagnoses")
    def diagnoses(
        job: Key = None,
        attempt: AttemptNumber = None,
        state: Literal["open", "resolved"] | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> DiagnosisPage:
        """Open and resolved diagnoses, newest first."""
        where = {"job": job, "attempt": attempt, "state": state}
        items, after = store.diagnoses(where, limit, int(cursor) if cursor else None)
        return DiagnosisPage(diagnoses=items, next=str(after) if after else None)

    @app.get("/v1/diagnoses/{id}")
    def diagnosis(id: str) -> Diagnosis:
        items, _ = store.diagnoses({"id": id.replace("\0", "?")}, 1, None)
        if not items:
            raise HTTPException(404, "No diagnosis has that id.")
        return items[0]

    return app
