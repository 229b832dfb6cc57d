"""Which hosts a diagnosis says to drain."""

import json

import pytest

from ccld_analyzer.schema.node_names import is_node_name
from ccld_analyzer.schema.report import Diagnosis, NamedRank, hosts_to_drain
from ccld_analyzer.schema.resolutions import resolve
from ccld_analyzer.schema.verdicts import Verdict
from support.scenes import a_diagnosis


def blaming(verdict, culprits=(), suspects=(), **fields):
    named = {"culprits": culprits, "suspects": suspects}
    named = {side: [NamedRank(rank=0, host=host) for host in hosts] for side, hosts in named.items()}
    return a_diagnosis(kind=verdict.kind.value, cause=verdict.cause, **named, **{"remedy": "drain_host"} | fields)


@pytest.mark.parametrize(
    ("diagnosis", "hosts"),
    [
        (blaming(Verdict.GPU_FAULT, ["b", "a", "b", None]), ["a", "b"]),
        (blaming(Verdict.GPU_FAULT, ["a"], remedy="investigate"), []),
        (blaming(Verdict.GPU_FAULT, ["a"], resolution="recovered"), ["a"]),
        (blaming(Verdict.GPU_FAULT, ["ALL", "n[1-9]", "a"]), ["a"]),
        (blaming(Verdict.DEAD_LINK, suspects=["a", "a"]), ["a"]),
        (blaming(Verdict.DEAD_LINK, ["a"], resolution="job_ended"), ["a"]),
        (blaming(Verdict.DEAD_LINK, ["a"], resolution="recovered"), []),
        (blaming(Verdict.SLOW_LINK, ["a"], ["b"]), ["a"]),
    ],
)
def test_hosts_to_drain(diagnosis, hosts):
    assert hosts_to_drain(diagnosis) == json.loads(diagnosis.model_dump_json())["drain_hosts"] == hosts


def test_drain_hosts_that_were_read_back_do_not_outlive_a_recovery():
    served = blaming(Verdict.DEAD_LINK, ["a"])
    read_back = Diagnosis.model_validate_json(served.model_dump_json())
    assert read_back == served
    text = resolve(read_back, "recovered", 1, 2).model_dump_json()
    assert text.count("drain_hosts") == 1 and json.loads(text)["drain_hosts"] == []


@pytest.mark.parametrize(
    "text", ["", "ALL", "aLl", "n[1-9]", "a,b", "a b", "/etc/hosts", "a\n", "-a", "a;b", "n\u0661"]
)
def test_text_that_is_not_one_node(text):
    assert not is_node_name(text)


@pytest.mark.parametrize("text", ["all-1", "tall", "7", "gpu_7.example.com"])
def test_node_names(text):
    assert is_node_name(text)
