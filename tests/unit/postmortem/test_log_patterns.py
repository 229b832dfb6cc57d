"""Runs the examples of every log pattern and parser through the real reader."""

import io
import pkgutil
import re

import pytest

from ccld_analyzer.postmortem.evidence import Evidence, Unreadable
from ccld_analyzer.postmortem.logs import pattern, patterns, reader
from ccld_analyzer.postmortem.logs.prefixes import origin
from support.postmortem.log_verdicts import stall

PATTERNS = [(one, example) for program in reader.PROGRAMS for one in program.PATTERNS for example in one.examples]
RECORDS = [example for parser in reader.record_parsers() for example in parser.examples]


def read(example):
    logs, evidence = reader.Logs(), Evidence()
    logs.read(io.BytesIO(f"step 1\n{example}\nstep 2\n".encode()), "job.log")
    logs.add_to(evidence)
    return evidence


def test_every_program_is_read_and_every_pattern_has_an_example():
    files = {f"{patterns.__name__}.{module.name}" for module in pkgutil.iter_modules(patterns.__path__)}
    assert {program.__name__ for program in reader.PROGRAMS} == files
    assert all(one.examples for program in reader.PROGRAMS for one in program.PATTERNS)


@pytest.mark.parametrize(("one", "example"), PATTERNS, ids=[example for _, example in PATTERNS])
def test_an_example_gives_the_facts_of_its_own_pattern_and_no_others(one, example, monkeypatch):
    keyword = re.escape(one.keyword) if isinstance(one.keyword, bytes) else one.keyword
    assert re.search(keyword, example.encode())
    expected = one.fact(re.search(one.regex, example), origin(example))
    recorded, record = [], pattern.record
    monkeypatch.setattr(pattern, "record", lambda fact, timeline: (recorded.append(fact), record(fact, timeline)))
    try:
        read(example)
    except Unreadable as reason:
        assert "RAS report in text" in str(reason)
    assert recorded and repr(recorded) == repr(expected if isinstance(expected, list) else [expected])


@pytest.mark.parametrize("example", RECORDS)
def test_an_example_of_a_parser_gives_evidence(example):
    evidence = read(example)
    assert evidence.processes or evidence.xids


@pytest.mark.parametrize("nuls", [4, 5, 4096])
def test_a_log_that_begins_with_nuls_is_not_taken_for_wide_text(nuls):
    logs, evidence = reader.Logs(), Evidence()
    assert logs.read(io.BytesIO(bytes(nuls) + "\n".join(stall()).encode()), "job.log")
    logs.add_to(evidence)
    assert len(evidence.processes) == 8
