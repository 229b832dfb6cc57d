"""The query parameters and error responses that several routes share."""

from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Query
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

Limit = Annotated[int, Query(ge=1, le=1000, description="The maximum number of items. A page ends near 512 KiB.")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The previous page's `next`.")]
Text = Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]*$")]
Number = Annotated[int | None, Query(ge=0, lt=2**31)]
WhichAttempt = Annotated[int | None, Query(ge=0, lt=2**31, description="The default is the latest attempt.")]


async def _job(job: Annotated[str, Path(description="The job's key, with a slash as %2F.")]) -> str:
    return unquote(job)


JobKey = Annotated[str, Depends(_job)]


class KeepKeysQuoted:
    """Middleware that keeps %2F encoded in job paths, so that a slash in a job's key does not change the route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["raw_path"].startswith(b"/v1/jobs/"):
            scope = {**scope, "path": scope["raw_path"].decode(errors="replace")}
        await self._app(scope, receive, send)


class Problem(BaseModel):
    detail: str


def problem(status: int, meaning: str) -> dict[int | str, dict[str, Any]]:
    return {status: {"description": meaning, "content": {"application/json": {"schema": Problem.model_json_schema()}}}}


NO_DATABASE = problem(503, "The database failed.")
NO_JOB = NO_DATABASE | problem(404, "No such job or attempt.")
