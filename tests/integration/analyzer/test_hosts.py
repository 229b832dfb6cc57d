"""Hosts that are convicted across jobs: in the database, over REST and in `ccld status`."""

import contextlib
import json
import time

import pytest

from ccld_analyzer.schema.report import NamedRank, moment
from ccld_analyzer.store.errors import StoreError
from ccld_analyzer.store.hosts import HostFilter, Unsaved
from ccld_analyzer.store.store import Changes, Store
from support.scenes import a_diagnosis
from support.served import get, serving

ODD = "$(reboot)\x1b[2J,n[1-9]"


def convicts(id, job, *hosts, days_ago=0, side="culprits", **fields):
    named = {"culprits": [], side: [NamedRank(rank=rank, host=host) for rank, host in enumerate(hosts)]}
    when = {"detected_at": moment(time.time() - days_ago * 86_400), "state": "resolved"}
    return a_diagnosis(id=id, job=job, **named | when | fields)


def save(store, *diagnoses):
    store.save(Changes(diagnoses={one.id: one for one in diagnoses}))


def history():
    failed = {"kind": "hardware_fault", "cause": "gpu", "remedy": "drain_host"}
    return [
        convicts("repaired", "a", "old", days_ago=20, **failed),
        convicts("lasting", "z", "sick", days_ago=9, state="open", **failed),
        convicts("gpu", "a", "bad", days_ago=3, **failed),
        *(convicts(f"stall-{n}", "bc"[n % 2], "bad", "bad", days_ago=2 - n / 10) for n in range(6)),
        convicts("port", "d", "dark", ODD, side="suspects", days_ago=1, **failed),
        convicts("once", "e", "unlucky", None),
        convicts("checkpoint", "f", "busy", severity="info"),
        convicts("unsure", "g", "suspected", side="suspects"),
    ]


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Store("sqlite://")) as store, serving(store=store) as server:
        save(store, *history())
        yield server


def test_only_convictions_count_and_one_that_is_withdrawn_goes(database):
    def hosts(**wanted):
        found, _ = store.hosts(HostFilter(**wanted), 9, None)
        return {host.host: (host.jobs, host.convictions, host.open, host.remedy) for host in found}

    with contextlib.closing(Store(database)) as store:
        save(store, *history())
        assert set(hosts()) == {"bad", "unlucky", "dark", ODD, "sick", "old"}
        assert hosts(min_jobs=2) == {"bad": (3, 7, 0, "drain_host")}
        assert hosts(remedy="investigate") == {"unlucky": (1, 1, 0, "investigate")}
        assert hosts(host="bad", since=time.time() - 2.5 * 86_400) == {"bad": (2, 6, 0, "investigate")}
        (bad,), _ = store.hosts(HostFilter(), 1, None)
        assert [one.id for one in bad.latest] == ["stall-5", "stall-4", "stall-3", "stall-2", "gpu"]
        assert [one.id for one in store.diagnoses({"host": "bad", "cause": "gpu"}, 9, None)[0]] == ["gpu"]
        save(store, convicts("once", "e", "unlucky", side="suspects"))
        assert "unlucky" not in hosts()


def test_only_a_failed_gpu_is_still_to_be_drained_once_the_job_has_recovered():
    over = {"kind": "hardware_fault", "remedy": "drain_host", "resolution": "recovered"}
    with contextlib.closing(Store("sqlite://")) as store:
        save(store, *(convicts(cause, "j", cause, cause=cause, **over) for cause in ("gpu", "link")))
        found = {host.host: (host.remedy, host.latest[0].remedy) for host in store.hosts(HostFilter(), 9, None)[0]}
        assert found == {"gpu": ("drain_host",) * 2, "link": ("investigate",) * 2}
        assert len(store.diagnoses({"remedy": "drain_host"}, 9, None)[0]) == 2


def test_hosts_are_listed_before_a_save_as_they_are_after_it(database):
    failed = {"kind": "hardware_fault", "cause": "gpu", "remedy": "drain_host", "state": "open"}
    withdrawn, vaguer = convicts("once", "e", "unlucky", side="suspects"), convicts("gpu", "a", "other")
    newer = [withdrawn, convicts("stall-0", "b", "bad", **failed)]
    fresh = convicts("fresh", "h", "new", ODD, days_ago=0.5, **failed)
    asked = [(HostFilter(), 9, None), (HostFilter(remedy="drain_host", since=time.time() - 86_400), 1, 1)]
    with contextlib.closing(Store(database)) as store:
        save(store, *history())
        assert not store.hosts(HostFilter("unlucky"), 9, None, Unsaved([withdrawn]))[0]
        with pytest.raises(StoreError):
            store.hosts(*asked[0], Unsaved([convicts("all", "j", *map(str, range(2001)))]))
        before = [store.hosts(*question, Unsaved(newer, [vaguer, fresh])) for question in asked]
        save(store, *newer, fresh)
        assert before == [store.hosts(*question) for question in asked]


def test_hosts_are_paged_with_the_most_jobs_first(server):
    first = get(server, "/v1/hosts?limit=4&since=2001-01-01").json()
    second = get(server, f"/v1/hosts?limit=4&cursor={first['next']}").json()
    assert [host["host"] for host in first["hosts"] + second["hosts"]] == ["bad", "unlucky", ODD, "dark", "sick", "old"]
    assert second["next"] is None


def test_the_exclude_list_has_only_recent_hosts_to_drain_and_only_names_of_nodes(server, ccld, caplog):
    status = "status", "--url", server.http_address
    assert ccld(*status, "--exclude")[:2] == (0, "bad,dark,sick\n")
    assert "reboot" in caplog.text
    assert ccld(*status, "--exclude", "--days", 30)[1] == "bad,dark,old,sick\n"
    table = ccld(*status, "--hosts")[1]
    assert table.splitlines()[1].split()[:4] == ["bad", "drain_host", "3", "7"] and "\x1b" not in table
    assert len(json.loads(ccld(*status, "--hosts", "--json")[1])["hosts"]) == 5


def test_the_exclude_list_has_no_name_that_slurm_would_expand(ccld):
    names = "ALL", "all", "aLl", "n[1-9]", "a,b", "a b", "/etc/hosts", "ALL\n", "all-1", "tall", "sim-7"
    with contextlib.closing(Store("sqlite://")) as store, serving(store=store) as server:
        save(store, convicts("gpu", "a", *names, kind="hardware_fault", cause="gpu", remedy="drain_host"))
        assert ccld("status", "--url", server.http_address, "--exclude")[:2] == (0, "all-1,sim-7,tall\n")
