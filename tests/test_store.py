"""The database, and the lists that REST makes of it."""

import contextlib
import sqlite3
import urllib.error

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from ccld_analyzer._ledger import Ledger
from ccld_analyzer.store._store import Changes, Store, StoreError
from ccld_analyzer.store._tables import metadata
from scenes import NOW, Scene


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path):
    url = f"sqlite:///{tmp_path}/ccld.db"
    Store(url).close()
    with sqlalchemy.create_engine(url).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_newer_releases_database_is_refused(tmp_path):
    Store(f"sqlite:///{tmp_path}/ccld.db").close()
    with contextlib.closing(sqlite3.connect(tmp_path / "ccld.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer ccld"):
        Store(f"sqlite:///{tmp_path}/ccld.db")


def test_diagnoses_are_paged_newest_first_and_filtered(lab):
    scene = Scene(2)
    scene.enter(scene.world, [0])
    (one,) = Ledger(scene.job, "").review(NOW, 1e9, ended=False)
    many = {str(n): one.model_copy(update={"id": str(n), "job": "a'; --" if n % 2 else "b"}) for n in range(5)}
    Store(f"sqlite:///{lab.folder}/ccld.db").save(Changes(diagnoses=many))
    analyzer = lab.analyzer()
    assert analyzer.get("/healthz") == {"status": "ok"}

    pages = [analyzer.get("/v1/diagnoses?limit=2")]
    while pages[-1]["next"]:
        pages.append(analyzer.get(f"/v1/diagnoses?limit=2&cursor={pages[-1]['next']}"))
    assert [[diagnosis["id"] for diagnosis in page["diagnoses"]] for page in pages] == [["4", "3"], ["2", "1"], ["0"]]
    assert [diagnosis["id"] for diagnosis in analyzer.diagnoses("job=a%27%3B+--")] == ["3", "1"]
    assert " ".join(pages[0]["diagnoses"][0]) == (
        "id job attempt class cause severity remedy state resolution started_at detected_at updated_at resolved_at "
        "culprits suspects waiting communicator slowdown summary evidence path action"
    )
    assert pages[0]["diagnoses"][0]["detected_at"] == "2001-09-09T01:46:40Z"
    for path, code in (("/v1/diagnoses?cursor=x", 422), ("/v1/jobs?limit=0", 422), ("/v1/diagnoses/none", 404)):
        with pytest.raises(urllib.error.HTTPError, match=str(code)):
            analyzer.get(path)
