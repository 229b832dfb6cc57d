"""Tokens and TLS, over real gRPC and HTTP."""

import contextlib
import logging
import queue
import re
import ssl
import types

import grpc
import pytest

from ccld.client.api import Api
from ccld.errors import BadInput
from ccld.settings.secrets import agent_credentials, read_token
from ccld_analyzer.peer_log import RateLimitFilter
from ccld_probe.agent.uplink.stream import Uplink, open_channel
from support.credentials import AGENTS, MUTUAL, READERS, TLS, TOKENS, access
from support.lab import TIMEOUT_S, wait_for
from support.served import batch, get, serving


def client_files(files, token=None, ca=None, name=None):
    names = token and f"{token}.token", ca and f"{ca}.crt", name and f"{name}.crt", name and f"{name}.key"
    return [one and files / one for one in names]


@pytest.fixture(scope="module")
def analyzers(files):
    with contextlib.ExitStack() as stack:
        kinds = {"tokens": TOKENS, "tls": TOKENS | TLS, "mutual": MUTUAL}
        yield {kind: stack.enter_context(serving(access(files, options))) for kind, options in kinds.items()}


def warnings_of_agents(caplog):
    return [one.message for one in caplog.records if one.name == "ccld.agent" and one.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("kind", "agent", "reader"),
    [
        ("tokens", ["agent"], ["reader"]),
        ("tls", ["agent", "ca"], ["reader", "ca"]),
        ("mutual", [None, "ca", "agent"], [None, "ca", "reader"]),
    ],
)
def test_a_reader_sees_what_an_agent_has_sent(analyzers, files, kind, agent, reader):
    uplink = Uplink(str(analyzers[kind].grpc_address), agent_credentials(*client_files(files, *agent)))
    uplink.stream(TIMEOUT_S).send([batch("admitted")])
    assert uplink.close(TIMEOUT_S)
    api = Api(str(analyzers[kind].http_address), *client_files(files, *reader))
    assert wait_for(lambda: api.items("jobs"))[0]["job"] == "admitted"


@pytest.mark.parametrize(
    ("kind", "host", "agent", "cure"),
    [
        ("tokens", "127.0.0.1", [], "needs the agents' token.*--agent-token-file"),
        ("tokens", "127.0.0.1", ["reader"], "not the agents' token.*--agent-token-file"),
        ("tokens", "127.0.0.1", ["agent", "ca"], "uses? TLS"),
        ("tls", "127.0.0.1", ["agent"], "pass --tls-ca"),
        ("tls", "127.0.0.1", ["agent", "agents"], "another CA signed it"),
        ("tls", "localhost", ["agent", "ca"], "another name"),
        ("mutual", "127.0.0.1", [None, "ca"], "--client-cert"),
        ("mutual", "127.0.0.1", [None, "ca", "reader"], "--client-cert"),
    ],
)
def test_an_agent_that_is_kept_out_is_told_the_cure_once(analyzers, files, caplog, kind, host, agent, cure):
    caplog.set_level(logging.DEBUG, "ccld")
    uplink = Uplink(f"{host}:{analyzers[kind].grpc_address.port}", agent_credentials(*client_files(files, *agent)))
    wait_for(lambda: caplog.text.count("The stream ended") >= 2)
    uplink.warn_of_outage()
    assert uplink.stream() is None and not uplink.close(TIMEOUT_S)
    (warning,) = warnings_of_agents(caplog)
    assert re.search(cure, warning), caplog.text
    assert AGENTS not in caplog.text and READERS not in caplog.text


@pytest.mark.parametrize("method", ["Stream", "Watch"])
def test_the_token_is_checked_before_any_message_is_read(analyzers, method):
    with open_channel(str(analyzers["tokens"].grpc_address)) as channel:
        call, silence = channel.stream_stream(f"/ccld.v1.Analyzer/{method}"), queue.SimpleQueue()
        assert call(iter(silence.get, None), timeout=TIMEOUT_S).code() == grpc.StatusCode.UNAUTHENTICATED
        silence.put(None)
        garbage = call(iter([b"\xff"]), metadata=[("authorization", f"Bearer {AGENTS}")])
        with pytest.raises(grpc.RpcError, match="not one of ccld's"):
            list(garbage)


@pytest.mark.parametrize(
    ("kind", "scheme", "reader", "cure"),
    [
        ("tokens", "http", [], "401.*--token-file"),
        ("tokens", "http", ["agent"], "401.*--token-file"),
        ("tokens", "http", ["reader", "ca"], "https://"),
        ("tokens", "https", ["reader", "ca"], "that it uses TLS"),
        ("tls", "http", ["reader"], "https://"),
        ("tls", "https", ["reader", "agents"], "not trusted.*--tls-ca"),
        ("mutual", "https", [None, "ca"], "403.*--client-cert"),
        ("mutual", "https", [None, "ca", "agent"], "--reader-ca"),
    ],
)
def test_a_reader_that_is_kept_out_is_told_the_cure(analyzers, files, kind, scheme, reader, cure):
    with pytest.raises(BadInput, match=cure):
        Api(f"{scheme}://{analyzers[kind].http_address}", *client_files(files, *reader)).items("jobs")


def test_only_the_routes_that_say_nothing_of_jobs_are_open(analyzers, files):
    tls = ssl.create_default_context(cafile=files / "ca.crt")
    tls.verify_flags = ssl.VERIFY_DEFAULT
    routes = [*get(analyzers["tokens"], "/openapi.json").json()["paths"], "/docs", "/openapi.json", "/healthz/../x"]
    for kind, refusal in (("tls", 401), ("mutual", 403)):
        answers = {route: get(analyzers[kind], route, tls=tls).status_code for route in routes}
        others = {route: status for route, status in answers.items() if status != refusal}
        assert others == dict.fromkeys(["/healthz", "/readyz", "/docs", "/openapi.json"], 200)
    assert "ccld_agents" in get(analyzers["tls"], "/metrics", token=READERS, tls=tls).text


@pytest.mark.parametrize(("door", "other"), [("grpc", "http"), ("http", "grpc")])
def test_each_address_beyond_loopback_needs_a_guard_of_its_own(files, door, other):
    who, wide = {"grpc": "agent", "http": "reader"}, {door: "0.0.0.0:7770"}
    for options in ({}, TLS, {f"{who[other]}_token_file": "agent.token"}, TLS | {f"{who[other]}_ca": "ca.crt"}):
        with pytest.raises(BadInput, match=f"--{who[door]}-token-file.*--insecure"):
            access(files, options, **wide)
    for options in ({f"{who[door]}_token_file": "agent.token"}, TLS | {f"{who[door]}_ca": "ca.crt"}):
        for insecure in (False, True):
            assert getattr(access(files, options, insecure=insecure, **wide), f"{who[door]}s").guarded
    assert not access(files, {}, insecure=True, **wide).agents.guarded


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (TOKENS | {"reader_token_file": "agent.token"}, "are the same"),
        ({"agent_token_file": "empty"}, "does not hold a token"),
        ({"agent_token_file": "agent.key"}, "does not hold a token"),
        ({"agent_token_file": "missing"}, "cannot read"),
        ({"agent_ca": "agents.crt"}, "need TLS"),
        ({"tls_cert": "analyzer.crt"}, "Give both"),
        (TLS | {"tls_key": "agent.key"}, "mismatch"),
        (TLS | {"tls_key": "analyzer.locked"}, "passphrase"),
        (TLS | {"tls_cert": "analyzer.key"}, "PEM certificates"),
        (TLS | {"agent_ca": "cut.crt"}, "PEM certificates"),
        (MUTUAL | {"reader_ca": "agents.crt"}, "share a CA"),
    ],
)
def test_options_that_would_not_guard_are_refused(files, options, cause):
    with pytest.raises(BadInput, match=cause):
        access(files, options)


def test_a_token_may_be_saved_on_windows(tmp_path):
    (tmp_path / "token").write_text(f"{AGENTS}\r\n\r\n", "utf-8-sig")
    assert read_token(tmp_path / "token") == AGENTS


def test_a_log_that_peers_cause_says_each_thing_once_a_minute(monkeypatch):
    seldom = RateLimitFilter()

    def shown(at_s, message):
        record = logging.makeLogRecord({"msg": message})
        with monkeypatch.context() as patch:
            patch.setattr("ccld_analyzer.peer_log.time", types.SimpleNamespace(monotonic=lambda: at_s))
            return seldom.filter(record) and record.getMessage()

    said = [shown(*one) for one in [(0, "No."), (1, "No."), (2, "Other."), (59, "No."), (61, "No.")]]
    assert said == ["No.", False, "Other.", False, "No. (2 similar messages were left out.)"]


def test_a_run_gets_its_report_over_tls_and_its_job_never_sees_the_token(analyzers, files, lab):
    server = analyzers["tls"]
    options = "--analyzer", server.grpc_address, "--tls-ca", files / "ca.crt", "--report", "report.json"
    job = lab.ccld(
        *("run", *options, "--", "sh", "-c", "env; echo END; until [ -e done ]; do sleep 0.1; done"),
        CCLD_AGENT_TOKEN_FILE=files / "agent.token",
        CCLD_RING_DIR=lab.rings,
    )
    ranks = batch("guarded")
    ranks.ranks[0].identity.run = job.until(r"CCLD_RUN=(\w+)\n")[1]
    uplink = Uplink(str(server.grpc_address), agent_credentials(*client_files(files, "agent", "ca")))
    uplink.stream(TIMEOUT_S).send([ranks])
    assert uplink.close(TIMEOUT_S)
    report = lab.folder / "report.json"
    wait_for(lambda: report.exists() and "guarded" in report.read_text(), lab.logs)
    (lab.folder / "done").touch()
    assert AGENTS not in job.finish().out + job.err + report.read_text()
