"""The database, and the lists that REST makes of it."""

import concurrent.futures
import contextlib
import json
import sys
import threading

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from ccld_analyzer.access import Access, AccessPolicy
from ccld_analyzer.schema.report import JobSummary, moment
from ccld_analyzer.store.claims import Claim
from ccld_analyzer.store.errors import StoreError
from ccld_analyzer.store.hosts import HostFilter
from ccld_analyzer.store.store import Changes, Store, StoredJob
from ccld_analyzer.store.tables import metadata
from support.databases import load_released, sql
from support.scenes import a_diagnosis
from support.served import get, serving
from support.system.postgres import PASSWORD


@pytest.mark.parametrize(
    ("migration", "processes_at"), [("0001", ("processes", "jobs")), ("0004", ("by_rank", "processes"))]
)
def test_a_released_database_opens_whole_with_the_tables_that_the_code_uses(database, migration, processes_at):
    def column(name, table):
        return sorted(
            (json.loads(text) for (text,) in sql(database, f"SELECT CAST({name} AS TEXT) FROM {table}")), key=str
        )

    load_released(database, migration)
    jobs, diagnoses, processes = column("body", "jobs"), column("body", "diagnoses"), column(*processes_at)
    with contextlib.closing(Store(database)) as store:
        for (listed, _), stored in ((store.jobs({}, 9, None), jobs), (store.diagnoses({}, 9, None), diagnoses)):
            assert [item.attempt for item in listed] == [1, 0]
            bodies = (
                item.model_dump(mode="json", round_trip=True, exclude_unset=True, exclude={"last_heard_at"})
                for item in listed
            )
            assert sorted(bodies, key=str) == stored
        assert [one.model_dump()["drain_hosts"] for one in listed] == [[], []]  # no release stored this field
        (unended,), _ = store.jobs({"state": "running"}, 9, None)
        assert [(unended.last_heard_at,)] == [
            (moment(at),) for (at,) in sql(database, "SELECT written_at FROM jobs WHERE state = 'running'")
        ]
        (host,), _ = store.hosts(HostFilter(), 9, None)
        assert (host.host, host.convictions, host.open) == (diagnoses[0]["culprits"][0]["host"], 2, 1)
        assert store.diagnoses({"cause": diagnoses[0]["cause"], "remedy": diagnoses[0]["remedy"]}, 9, None)[0]
        assert len(store.jobs({"name": jobs[0]["name"], "user": jobs[0]["user"]}, 9, None)[0]) == 2
    assert column("by_rank", "processes") == processes
    with sqlalchemy.create_engine(database, poolclass=sqlalchemy.NullPool).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_newer_releases_database_is_refused(database):
    Store(database).close()
    sql(database, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer ccld"):
        Store(database)


@pytest.mark.parametrize(
    ("wrong", "right", "cause"),
    [
        (f"{PASSWORD}-not", PASSWORD, "authentication failed"),
        (f"x@{PASSWORD}@", f"{PASSWORD}@", "%40"),
        ("/none", "/postgres", "does not exist"),
        ("/postgres?colour=red", "/postgres", "colour"),
    ],
)
def test_a_url_that_will_never_work_is_refused_without_its_password(postgres_server, wrong, right, cause):
    with pytest.raises(StoreError, match=cause) as refusal:
        Store(postgres_server.url().replace(right, wrong).replace("postgresql://", "postgres://"))
    assert PASSWORD not in str(refusal.value)


def test_a_missing_driver_names_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(StoreError, match=r"pip install 'psycopg\[binary\]'"):
        Store("postgresql://127.0.0.1/ccld")


def test_analyzers_that_start_at_one_moment_migrate_once_and_take_different_numbers(database):
    together = threading.Barrier(4)

    def start(process):
        together.wait()
        with contextlib.closing(Store(database)) as store:
            together.wait()
            return store.claim([Claim(JobSummary(job="j"), "launch", {0: process}, 0)])[0].attempt.number

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(start, range(4))) == [0, 1, 2, 3]


def test_odd_text_and_a_large_job_are_stored_and_a_bad_row_blocks_no_other(database):
    odd = {"job": "a\0'\N{SNOWMAN}", "summary": "\0\\u0000", "waiting": list(range(16_383))}
    rows = {"odd": odd, "unwritable": {"summary": "\ud800"}, "unreadable": {}, "huge": {"attempt": 2**70}, "plain": {}}
    many = {id: a_diagnosis(id=id, **fields) for id, fields in rows.items()}
    with contextlib.closing(Store(database)) as store:
        store.save(Changes(diagnoses=many))
        sql(database, "UPDATE diagnoses SET body = '[]' WHERE id = 'unreadable'")
        assert store.diagnoses({}, 9, None) == ([many["plain"], many["odd"]], None)
        assert store.diagnoses({"job": odd["job"]}, 9, 10**16) == ([many["odd"]], None)


def test_a_list_does_not_wait_for_a_write(database):
    with contextlib.closing(Store(database)) as store:
        store.save(Changes(diagnoses={"one": a_diagnosis()}))

        def while_writing(connection, _):
            connection.exec_driver_sql("DELETE FROM diagnoses")
            return store.diagnoses({}, 9, None)[0]

        assert store._database.write(while_writing, exclusive=True) == [a_diagnosis()]


def test_diagnoses_are_paged_newest_first_and_filtered(database):
    one = a_diagnosis()
    many = {str(n): one.model_copy(update={"id": str(n), "job": "a'; --" if n % 2 else "b"}) for n in range(5)}
    with contextlib.closing(Store(database)) as store, serving(store=store) as server:
        store.save(Changes(diagnoses=many))
        assert get(server, "/healthz").json() == {"status": "ok"}
        pages = [get(server, "/v1/diagnoses?limit=2").json()]
        while pages[-1]["next"]:
            pages.append(get(server, f"/v1/diagnoses?limit=2&cursor={pages[-1]['next']}").json())
        pages.append(get(server, "/v1/diagnoses?job=a%27%3B+--").json())
        for path, code in (("/v1/diagnoses?cursor=x", 422), ("/v1/jobs?limit=0", 422), ("/v1/diagnoses/none", 404)):
            assert get(server, path).status_code == code
    assert [[one["id"] for one in page["diagnoses"]] for page in pages] == [["4", "3"], ["2", "1"], ["0"], ["3", "1"]]
    assert " ".join(pages[0]["diagnoses"][0]) == (
        "id job attempt class cause severity remedy state resolution started_at detected_at updated_at resolved_at "
        "culprits suspects waiting communicator slowdown summary evidence path action waits where witness info_until "
        "drain_hosts"
    )
    assert pages[0]["diagnoses"][0]["detected_at"] == "2001-09-09T01:46:40Z"


def end(store, ends):
    """Jobs begin in this order, and each ends so many seconds into 2027."""
    jobs = [
        JobSummary(job=job, attempt=0, state="ended", ended_at=moment(1_798_761_600 + s)) for job, s in ends.items()
    ]
    store.claim([Claim(job, "launch", {0: place}, 0.0, False, frozenset()) for place, job in enumerate(jobs)])
    store.save(Changes({(job.job, 0): StoredJob(job) for job in jobs}))


def test_ended_jobs_are_paged_by_their_ends_though_rows_come_and_go(database):
    def page(cursor):
        jobs, following = store.jobs({"state": "ended"}, 2, cursor)
        return [job.job for job in jobs], following

    with contextlib.closing(Store(database)) as store:
        end(store, {"long": 9, "a": 5, "b": 5, "c": 5, "brief": 1})
        first, cursor = page(None)
        sql(database, "DELETE FROM jobs WHERE job = 'c'")
        end(store, {"later": 10})
        second, cursor = page(cursor)
        assert (first, second, page(cursor)) == (["long", "c"], ["b", "a"], (["brief"], None))
        assert page(3)[0] == ["a", "long"]  # a cursor from before an upgrade


def test_status_takes_the_pages_address_and_shows_what_a_long_job_died_of(ccld):
    over, token = {"state": "resolved", "attempt": 0}, "a+b/c=0123456789abcdef"
    fatal = {"kind": "hardware_fault", "cause": "gpu", "severity": "critical", "resolution": "job_ended"}
    passing = a_diagnosis(resolution="recovered", **over)
    found = [passing.model_copy(update={"id": "gpu", "job": "long"} | fatal)]
    found += (passing.model_copy(update={"id": str(n), "job": f"short-{n}" if n else "long"}) for n in range(22))
    with (
        contextlib.closing(Store("sqlite://")) as store,
        serving(Access(readers=AccessPolicy(token)), store=store) as server,
    ):
        end(store, {"long": 99} | {f"short-{n}": n for n in range(22)})
        store.save(Changes(diagnoses={one.id: one for one in found}))
        status, table, _ = ccld("status", "--url", f"http://{server.http_address}/#token={token}")
        assert (status, len(table.splitlines())) == (0, 21)
        assert " ".join(table.splitlines()[1].split()) == "long 0 - - ended 0/? 0 hardware_fault/gpu rank 1 (job ended)"
        for route, expected in (("/", 2), ("/?token=%0A", 2), ("/hosts?host=a&token=" + token.replace("/", "%2F"), 0)):
            assert ccld("status", "--url", f"http://{server.http_address}/#{route}", "--exclude")[0] == expected
