"""The page, the dashboards and the alerts cannot import `Verdict`, so these tests hold their copies to it."""

import re

import pytest

from ccld_analyzer.schema.verdicts import MISMATCHES, SLOW_CLASSES, Remedy, Severity, Verdict, VerdictClass
from support.paths import ROOT

PAGE = ROOT / "analyzer/ccld_analyzer/web/page"
VALUES = {
    "class": set(VerdictClass),
    "cause": {verdict.cause for verdict in Verdict},
    "severity": set(Severity),
    "remedy": set(Remedy),
}


def selectors(pattern):
    """Return the (label, value) pairs in the PromQL of these files, with each branch of a regex on its own."""
    text = "".join(path.read_text() for path in ROOT.glob(pattern)).replace('\\"', '"')
    found = re.findall(rf'\b({"|".join(VALUES)})(?:=|!=|=~|!~)"([^"]+)"', text)
    return {(label, branch) for label, value in found for branch in value.split("|")}


def matching(label, pattern):
    return {value for value in VALUES[label] if re.fullmatch(pattern, value)}


def test_the_pages_titles_and_severities_are_real_ones():
    text = (PAGE / "widgets/verdicts.js").read_text()
    titled = set(re.findall(r'^  "(\w+/\w+)": ', text, re.MULTILINE))
    assert titled and titled <= set(Verdict)  # a new verdict needs no title, since the page can show its cause
    assert re.findall(r"\w+", re.search(r"SEVERITIES = \[(.*)\]", text)[1]) == list(Severity)


def test_the_page_words_each_remedy_and_compares_only_with_real_values():
    text = "".join(path.read_text() for path in PAGE.rglob("*.js"))
    worded = re.findall(r"(\w+): ", re.search(r"REMEDIES = {(.*?)}", text, re.DOTALL)[1])
    assert set(worded) == set(Remedy) - {Remedy.NONE}
    compared = re.findall(rf'\.({"|".join(VALUES)}) [=!]== "(\w+)"', text)
    assert compared and [(label, value) for label, value in compared if value not in VALUES[label]] == []


@pytest.mark.parametrize("files", ["deploy/prometheus/*-rules.yml", "deploy/grafana/dashboards/*.json"])
def test_alerts_and_dashboards_select_only_real_values(files):
    found = selectors(files)
    assert found and [selector for selector in found if not matching(*selector)] == []


def test_the_alerts_patterns_select_exactly_the_slowdowns_and_the_mismatches():
    patterns = {one: matching(*one) for one in selectors("deploy/prometheus/*-rules.yml") if "*" in one[1]}
    assert patterns == {("class", ".*_slow"): SLOW_CLASSES, ("cause", ".*_mismatch"): {one.cause for one in MISMATCHES}}
