"""The status page in headless Chromium, against an analyzer that serves it."""

import contextlib
import re
import shlex
import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from ccld_analyzer.access import Access, AccessPolicy
from ccld_analyzer.schema.report import CodePlace, NamedRank
from ccld_analyzer.store.store import Changes, Store
from support.lab import wait_for
from support.scenes import a_diagnosis
from support.served import batch, get, serving, stub, with_plans
from support.system.browser import Tab, chromium
from support.timed import Call, TimedJob

TOKEN = "a+b/c=0123456789abcdef"
ODD = "<img src=x onerror=alert(1)>\"'`/ranks?a=%2F#&\x1b[2J\u202eend"
ODD_SHOWN = re.sub("[\x1b\u202e]", "\N{REPLACEMENT CHARACTER}", ODD)
STACK = [
    "wait (/usr/lib/python3.11/threading.py:327)",
    "<b>load</b> (/src/data.py:10)",
    *(f"fetch (/venv/lib/python3.11/site-packages/torch/loader.py:{line})" for line in range(4)),
    "<module> (/src/train.py:15)",
    "Thread pin:",
    "run (/src/pin.py:3)",
]


def past(id, hosts, side="culprits", **fields):
    """As an earlier analyzer left it in the database."""
    named = [NamedRank(rank=rank, host=host, pid=70 + rank, stack=STACK) for rank, host in enumerate(hosts, 1)]
    ended = {"state": "resolved", "resolution": "job_ended", "resolved_at": a_diagnosis().updated_at}
    return a_diagnosis(id=id, **{"culprits": [], side: named}, **ended | fields)


WAITS_FOR_WORKER = NamedRank(rank=4, stack=[STACK[0], "Waits for its DataLoader's worker (pid 9):", *STACK[:2]])
DEAD_LINK = {"kind": "hardware_fault", "cause": "link", "remedy": "drain_host"}
PAST = [
    past("it's $(id)", ["gpu-7", "gpu-8"], kind="hardware_fault", cause="gpu", remedy="drain_host"),
    past("lists", ["ALL", "gpu-[1-99]", "a,b", "x; reboot", ODD], remedy="drain_host", job=ODD, summary=ODD),
    a_diagnosis(
        id="loader",
        culprits=[WAITS_FOR_WORKER],
        resolution="job_ended",
        state="resolved",
        where=[CodePlace(frame=STACK[1], ranks=[4])],
    ),
    past("unsure", ["gpu-1", "gpu-2"], "suspects", remedy="drain_host"),
    past("checkpoint", ["gpu-3"], cause="busy", severity="info", remedy="none"),
    past("port", ["gpu-4", "gpu-4"], "suspects", **DEAD_LINK),
    past("odd port", ["a,b"], "suspects", **DEAD_LINK),
    past("flap", ["gpu-5"], resolution="recovered", **DEAD_LINK),
]


@contextlib.contextmanager
def reporting(server, crashed):
    """Of jobs, each with the rank that dies in it. Again and again, or they would fall silent."""
    over, batches = threading.Event(), [batch(job, crashed=rank) for job, rank in crashed.items()]

    def repeated():
        yield from map(batch, crashed)
        while not over.is_set():
            yield from batches
            over.wait(1)

    with stub(server) as analyzer:
        call = analyzer.Stream(repeated())
        yield
        over.set()
        list(call)


def until_diagnosed(server, count):
    wait_for(lambda: len(get(server, "/v1/diagnoses?state=open", token=TOKEN).json()["diagnoses"]) >= count)


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield Tab(browser)


@pytest.fixture(scope="module")
def address(tab):
    store = Store("sqlite://")
    crashed = {"healthy": None, "..": None, "llama": 1, ODD: 2}
    with serving(Access(readers=AccessPolicy(TOKEN)), store=store) as server, reporting(server, crashed):
        store.save(Changes(diagnoses={one.id: one for one in PAST}))
        until_diagnosed(server, 2)
        yield f"http://{server.http_address}/"
        tab.page.goto("about:blank")


@pytest.fixture
def visit(tab, address):
    """Opens a route with the token. The page must then neither complain nor ask anybody else for anything."""

    def visit(route):
        tab.page.goto(f"{address}#{route}{'&' if '?' in route else '?'}token={TOKEN}")
        return tab.page

    tab.complaints.clear()
    tab.requests.clear()
    yield visit
    assert tab.complaints == []
    assert [url for url in tab.requests if not url.startswith(address) or TOKEN in url] == []


def test_the_token_is_asked_for_or_taken_from_the_address(tab, address):
    page = tab.page
    page.goto(f"{address}#token=wrong")
    expect(page.get_by_text("The analyzer refused the last token.")).to_be_visible()
    assert page.url == f"{address}#/"
    page.keyboard.type(TOKEN + "\n")
    expect(page.get_by_role("heading", name="2 open faults")).to_be_visible()
    page.reload()
    expect(page.get_by_role("heading", name="2 open faults")).to_be_visible()
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    assert [complaint for complaint in tab.complaints if "401" not in complaint] == []


def test_the_job_list_leads_to_the_culprit(visit, tab):
    page = visit("/")
    page.get_by_role("table").get_by_role("link", name="llama").click()
    assert "token" not in page.url
    expect(page.locator(".ranks tbody tr").first).to_contain_text(re.compile("^1 culpritnode-aexited"))
    assert tab.pixels("critical") > 1000
    page.get_by_role("link", name="Exited: rank 1 on node-a").click()
    expect(page.locator(".named")).to_contain_text("Culpritrank 1 on node-a")
    expect(page.locator(".waits .below")).to_contain_text("Ranks 0, 2wait for rank 1")
    expect(page.locator(".path li").last).to_have_text("not_entered/exited")
    expect(page.locator(".command")).to_have_count(0)
    page.locator(".named").get_by_role("link", name="node-a").click()
    expect(page.get_by_role("row", name="node-a")).to_contain_text("Investigate")


def test_a_healthy_job_has_no_colour_of_alarm(visit, tab):
    page = visit("/jobs/healthy")
    expect(page.get_by_role("heading", name="healthy")).to_be_visible()
    expect(page.get_by_text("No fault is open")).to_be_visible()
    assert tab.pixels("running") > 0 == tab.pixels("critical") == tab.pixels("warning")
    assert page.locator(".critical, .warning").count() == 0


def test_odd_names_stay_text_and_still_link(visit):
    page = visit("/")
    page.get_by_label("Filter by").fill("<IMG")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("table").get_by_role("link", name=ODD_SHOWN).click()
    expect(page.locator("h1 bdi")).to_have_text(ODD_SHOWN)
    expect(page.locator("canvas")).to_have_accessible_name(re.compile("Culprit 2"))
    assert page.title() == f"{ODD_SHOWN} · ccld"
    visit("/diagnoses/lists")  # whose text has not been through the analyzer's own cleaning
    expect(page.locator(".lead .summary")).to_have_text(ODD_SHOWN)
    assert page.locator("main img").count() == 0
    assert not re.search("[\x1b\u202e]", page.content())
    visit("/jobs/..")
    expect(page.locator("h1 bdi")).to_have_text("..")


def test_the_drain_command_names_the_culprits_hosts_and_no_others(visit):
    page = visit(f"/diagnoses/{quote(PAST[0].id)}")
    page.get_by_role("button", name="Copy").click()
    copied = wait_for(lambda: page.evaluate("navigator.clipboard.readText()"))
    reason = "Reason=ccld hardware_fault/gpu it's $(id)"
    assert shlex.split(copied) == ["scontrol", "update", "NodeName=gpu-7,gpu-8", "State=DRAIN", reason]
    assert copied.endswith("s $(id)'")  # in single quotes, where a shell expands nothing
    visit("/diagnoses/lists")
    expect(page.get_by_text("No command is given for ALL, gpu-[1-99], a,b, x; reboot")).to_be_visible()
    assert page.locator(".command").count() == 0


def test_a_host_is_to_be_drained_for_a_port_that_is_down_and_not_for_one_that_came_back(visit):
    page = visit("/diagnoses/port")
    expect(page.locator(".headline").first).to_have_text("Drain gpu-4")
    expect(page.locator(".command")).to_contain_text("NodeName=gpu-4 State=DRAIN")
    assert "do not drain" not in page.locator("main").inner_text()
    visit("/diagnoses/odd%20port")
    expect(page.get_by_text("No command is given for a,b")).to_be_visible()
    expect(page.get_by_text("The host's network port is at fault")).to_be_visible()
    visit("/diagnoses/flap")
    expect(page.locator(".headline").first).to_have_text("The job has recovered")
    assert page.locator(".command").count() == 0


@pytest.mark.parametrize(("id", "words"), [("unsure", "None is blamed"), ("checkpoint", "Nothing is broken here")])
def test_neither_a_suspect_nor_a_busy_rank_is_called_a_culprit(visit, id, words):
    page = visit(f"/diagnoses/{id}")
    expect(page.locator(".named")).to_contain_text(words)
    assert not re.search("culprit|scontrol", page.locator("main").inner_html(), re.IGNORECASE)


def test_a_stall_shows_where_it_is_and_the_stack_of_the_worker(visit):
    page = visit("/diagnoses/loader")
    expect(page.locator(".panel", has_text="Where in the code")).to_contain_text("Rank 4<b>load</b> /src/data.py:10")
    expect(page.locator("details.thread[open]")).to_contain_text("Waits for its DataLoader's worker (pid 9)")


def test_a_refresh_keeps_what_the_reader_was_doing(visit, tab):
    page = visit(f"/diagnoses/{quote(PAST[0].id)}")
    expect(page.get_by_text("Ranks 1\N{EN DASH}2, innermost call first")).to_be_visible()
    assert page.locator(".frame.own:visible b").all_inner_texts() == ["<b>load</b>", "<module>"]
    page.get_by_text("4 library frames").press("Enter")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.frame.own')), scrollTo(0, 150)")
    doing = "[scrollY, `${getSelection()}`, document.activeElement.textContent, document.activeElement.parentNode.open]"
    tab.refreshed()
    assert page.evaluate(doing) == [150, STACK[1].replace("(", "").replace(")", ""), "4 library frames", True]


def test_a_hidden_tab_asks_nothing(visit, tab):
    page = visit("/hosts")
    expect(page.get_by_role("heading", name="Blamed hosts")).to_be_visible()
    tab.hide(True)
    assert page.title().startswith("[Paused]")
    tab.requests.clear()
    page.wait_for_timeout(3000)  # longer than between refreshes
    assert not [url for url in tab.requests if url.endswith("/healthz")]
    tab.hide(False)
    expect(page.locator("#pulse b")).to_have_text("Live")


def test_nothing_is_wider_than_a_phone(visit):
    page = visit("/")
    desk = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    for route, part in (
        ("/", "table"),
        (f"/jobs/{quote(ODD_SHOWN, safe='')}", "canvas"),
        ("/diagnoses/lists", ".lead"),
    ):
        expect(visit(route).locator(part).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.set_viewport_size(desk)


def test_plans_are_drawn_and_only_a_blamed_ranks_overrun_is_a_warning(tab):
    page, factors = tab.page, {"level": [1.3] * 3, "slow": [1.3, 1.56, 1.3]}
    tab.complaints.clear()
    with serving() as server:
        with stub(server) as analyzer:
            list(analyzer.Stream(with_plans(batch(job), range(40), slower) for job, slower in factors.items()))
        wait_for(lambda: get(server, "/v1/diagnoses?cause=straggler").json()["diagnoses"])
        for job, words, warnings in (("level", "1 normal", 0), ("slow", "1 culprit20% slower", 1)):
            page.goto(f"http://{server.http_address}/#/jobs/{job}")
            expect(page.locator(".plans tbody tr").filter(has_text=words)).to_contain_text("512231 of 4")
            assert (page.locator("plan-bars span").count(), page.locator(".blamed").count()) == (3 * 32, warnings)
        assert page.locator(".blamed .beyond").last.bounding_box()["height"] > 3
        page.goto("about:blank")
    assert tab.complaints == []


def test_where_the_time_goes_is_drawn_with_its_fixes_and_bandwidths(tab):
    page, job = tab.page, TimedJob(lambda step: [Call(0.075, 0.025, 50 * 10**6)], 2, group=ODD)
    tab.complaints.clear()
    with serving() as server:
        with stub(server) as analyzer:
            list(analyzer.Stream(job.second() for _ in range(6)))
        wait_for(lambda: get(server, "/v1/jobs/job/report").json().get("shares"))
        page.goto(f"http://{server.http_address}/#/jobs/job")
        expect(page.locator(".time .legend")).to_contain_text("Computation75%75 ms")
        widths = [page.locator(f"time-bar .{part}").bounding_box()["width"] for part in ("computation", "transfer")]
        assert widths[0] == pytest.approx(3 * widths[1], rel=0.01)
        expect(page.locator(".fixes li")).to_contain_text("Overlap transfers with computation: saves up to 25%.")
        page.get_by_text("Bandwidth by communicator and size").click()
        expect(page.locator(".time tbody td")).to_have_text(
            [ODD_SHOWN, "2", "0", "all_reduce", "47.7 MiB", "1", "25 ms", "\N{EN DASH}", "2", "2"]
        )
        page.goto("about:blank")
    assert tab.complaints == []


def test_one_rank_of_4096_stands_out_and_can_be_read_after_the_analyzer_has_gone(tab):
    page = tab.page
    with serving() as server:
        with stub(server) as analyzer:
            list(analyzer.Stream(batch("large", crashed=rank, size=4096) for rank in (None, 3001)))
        until_diagnosed(server, 1)
        page.goto(f"http://{server.http_address}/#/jobs/large")
        expect(page.locator("canvas")).to_have_accessible_name(re.compile("4095. Culprit 3001"))
        assert tab.pixels("critical") > 1000
        assert page.locator("canvas").bounding_box()["height"] < 500
        page.locator("canvas").press("ArrowDown")
        expect(page.get_by_role("status")).to_contain_text("Rank 3001 on node-a")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Ranks 2944\N{EN DASH}3071 over time")).to_be_visible()
        page.locator("canvas").click(position={"x": 50, "y": 23})
        expect(page.get_by_role("heading", name="Ranks 2944\N{EN DASH}2975 over time")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("The analyzer does not answer. What you see is from")
    assert page.title().startswith("[Not live]")
    page.get_by_role("link", name="Exited: rank 3001").click()
    expect(page.locator(".named")).to_contain_text("rank 3001 on node-a")
    expect(page.locator("#pulse b")).to_have_text("Not live")


def test_without_the_analyzer_an_answer_is_shown_only_at_the_address_that_asked_for_it(tab):
    page, store = tab.page, Store("sqlite://")
    failed = [past(host, [host], kind="hardware_fault", cause="gpu", remedy="drain_host") for host in ("a", "b", "c")]
    with serving(store=store) as server:
        store.save(Changes(diagnoses={one.id: one for one in failed}))
        hosts = f"http://{server.http_address}/#/hosts"
        for query, rows in (("", 3), ("?host=a", 1), ("?host=b", 1), ("?host=innocent", 0)):
            page.goto(hosts + query)
            expect(page).to_have_title(f"{query.removeprefix('?host=') or 'Hosts'} · ccld")
            expect(page.locator("main a.host")).to_have_count(rows)
    expect(page.locator("#pulse b")).to_have_text("Not live")
    page.goto(hosts)
    expect(page.locator("main a.host")).to_have_text(["a", "b", "c"])
    for host in "ab":
        page.goto(f"{hosts}?host={host}")
        expect(page.locator(".command")).to_contain_text(f"NodeName={host} ")
    page.goto(f"{hosts}?host=c")
    expect(page.locator("main h1")).to_have_text("No answer")
    assert not re.search("scontrol|blame", page.locator("main").inner_text())
    page.goto("about:blank")


def test_a_hosts_command_is_hidden_while_the_answer_for_another_is_awaited(visit):
    page = visit("/hosts?host=gpu-7")
    expect(page.locator(".command")).to_contain_text("NodeName=gpu-7 ")
    page.route("**/v1/hosts?host=gpu-8*", lambda request: None)
    with page.expect_request("**/v1/hosts?host=gpu-8*"):
        page.get_by_label("Exact host name").fill("gpu-8")
    expect(page.locator(".command")).to_be_hidden()
    page.unroute_all()  # which lets the request go on
    expect(page.locator(".command:visible")).to_contain_text("NodeName=gpu-8 ")
