"""The REST API against its own schema, and while the analyzer is busy."""

import contextlib
import http.client
import socket
from urllib.parse import quote

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from ccld_analyzer.schema.report import Diagnosis
from ccld_analyzer.service import grpc_service
from ccld_analyzer.store.store import Changes, Store
from ccld_analyzer.web import listener
from support.lab import TIMEOUT_S, wait_for
from support.served import batch, get, held, serving, stub

JOBS = ("llama", "<b>\N{SNOWMAN}", "a/b", "a/b/ranks", "%2F ?#")
BATCHES = [batch(job, crashed=crashed) for job in JOBS for crashed in (None, 1)]


@pytest.fixture(scope="module")
def server():
    with serving() as server, stub(server) as analyzer:
        list(analyzer.Stream(iter(BATCHES)))
        wait_for(lambda: len(diagnoses(server)) >= len(JOBS))
        yield server


def diagnoses(server):
    return get(server, "/v1/diagnoses").json()["diagnoses"]


def test_no_request_breaks_the_analyzer_or_its_schema(server):
    api, statuses = schemathesis.openapi.from_dict(get(server, "/openapi.json").json()), set()
    conformance = checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance

    def check(case):
        url, checked = f"http://{server.http_address}", [not_a_server_error, *conformance]
        statuses.add(case.call_and_validate(url, session=session, checks=checked, timeout=TIMEOUT_S).status_code)

    seeded = settings(max_examples=6, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
    with requests.Session() as session:
        session.trust_env = False
        for operation in (found.ok() for found in api.get_all_operations()):
            for mode in schemathesis.GenerationMode if operation.query else [schemathesis.GenerationMode.POSITIVE]:
                seeded(given(operation.as_strategy(generation_mode=mode))(check))()
        for diagnosis in diagnoses(server):
            check(api["/v1/diagnoses/{id}"]["GET"].Case(path_parameters={"id": diagnosis["id"]}))
        for route in ("", "/ranks", "/timeline", "/plans"):
            check(api["/v1/jobs/{job}" + route]["GET"].Case(path_parameters={"job": JOBS[0]}))
    assert statuses == {200, 404, 422}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_is_found_by_its_key_whatever_that_holds(server, job):
    path = f"/v1/jobs/{quote(job, safe='')}"
    report = get(server, path).json()
    assert (report["job"], {one["job"] for one in report["diagnoses"]}) == (job, {job})
    assert [rank["role"] for rank in get(server, f"{path}/ranks").json()["ranks"]] == ["waiting", "culprit", "waiting"]
    assert get(server, f"{path}/plans").json() == {"plans": [], "next": None}
    assert get(server, f"{path}?attempt=1").status_code == get(server, f"{path}x/ranks").status_code == 404


@pytest.mark.parametrize(
    ("path", "status"),
    [("core/api.js", 200), ("core", 404), ("../app.py", 404), ("%2e%2e/app.py", 404), ("../v1/jobs", 404)],
)
def test_the_page_route_serves_only_the_pages_own_files(server, path, status):
    with contextlib.closing(http.client.HTTPConnection(*server.http_address, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", f"/page/{path}")  # other clients would remove the dots
        assert connection.getresponse().status == status


def test_ranks_and_diagnoses_are_filtered_and_ranks_are_paged(server):
    def ranks(query):
        page = get(server, f"/v1/jobs/llama/ranks?{query}").json()
        return [rank["rank"] for rank in page["ranks"]], page["next"]

    wait_for(lambda: ranks("state=exited") == ([1], None))
    assert (ranks("limit=2"), ranks("limit=2&cursor=2")) == (([0, 1], "2"), ([2], None))
    assert (ranks("role=waiting&host=node-a")[0], ranks("host=node-b")[0], ranks("rank=2")[0]) == ([0, 2], [], [2])
    rows = get(server, "/v1/jobs/llama/timeline?first=1&last=9").json()["rows"]
    assert ([row["first"] for row in rows], rows[0]["states"][-1]) == ([1, 2], "x")
    assert get(server, "/v1/jobs/llama/timeline?first=7").json()["rows"] == []
    wanted = {"class": "not_entered", "cause": "exited", "severity": "critical", "host": "node-a"}
    for name, other in {"class": "inconsistent", "cause": "gpu", "severity": "info", "host": "node-b"}.items():
        found = (get(server, f"/v1/diagnoses?{name}={value}").json()["diagnoses"] for value in (wanted[name], other))
        assert list(map(len, found)) == [len(JOBS), 0], name


def test_every_route_answers_during_a_review_and_health_fails_if_it_never_ends(server, monkeypatch):
    with held(monkeypatch):
        first = diagnoses(server)[-1]
        assert get(server, f"/v1/diagnoses/{first['id']}").json()["job"] == first["job"]
        assert len(get(server, "/v1/jobs").json()["jobs"]) == len(JOBS)
        sent = sum(one.ByteSize() for one in BATCHES)
        assert f"ccld_received_bytes_total {sent}.0" in get(server, "/metrics").text
        assert get(server, "/healthz").status_code == 200
        assert get(server, "/readyz").json() == {"status": "ready", "database": "ok"}
        monkeypatch.setattr(grpc_service, "STUCK_AFTER_S", 1)
        wait_for(lambda: get(server, "/healthz").status_code == 503)
        assert get(server, "/readyz").status_code == 503
    wait_for(lambda: get(server, "/healthz").status_code == 200)


@pytest.mark.parametrize(("waiting", "sizes"), [(2, [25, 5]), (16_383, [5] * 6)])
def test_a_page_of_large_diagnoses_ends_early_and_the_next_goes_on_from_there(server, waiting, sizes):
    store, model = Store("sqlite://"), diagnoses(server)[0] | {"waiting": list(range(waiting)), "job": "past"}
    ids = [f"{number:02}" for number in range(30)]
    with serving(store=store) as large:
        store.save(Changes(diagnoses={id: Diagnosis.model_validate(model | {"id": id}) for id in ids}))
        pages = [get(large, "/v1/diagnoses?limit=25").json()]
        while pages[-1]["next"]:
            pages.append(get(large, f"/v1/diagnoses?limit=25&cursor={pages[-1]['next']}").json())
    assert [len(page["diagnoses"]) for page in pages] == sizes
    assert [one["id"] for page in pages for one in page["diagnoses"]] == ids[::-1]


def test_a_request_that_is_too_large_or_too_slow_is_cut_off(server, monkeypatch):
    with socket.create_connection(server.http_address, TIMEOUT_S) as large:
        large.sendall(b"GET /" + b"x" * 20_000)
        assert b" 400 " in large.recv(100)
    monkeypatch.setattr(listener, "EXCHANGE_TIMEOUT_S", 0.1)
    with socket.create_connection(server.http_address, TIMEOUT_S) as slow:
        slow.sendall(b"GET /")
        with contextlib.suppress(ConnectionResetError):
            assert slow.recv(100) == b""
