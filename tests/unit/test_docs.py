"""The manual agrees with the repository: its links and paths exist, and the runbook covers each verdict and alert."""

import re

import pytest
import yaml

from ccld_analyzer.schema.verdicts import Verdict
from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNBOOK = ROOT / "docs/runbook.md"
REPOSITORY_PATH = re.compile(
    r"(?<![\w/.-])(?:analyzer|benchmarks|cli|deploy|docs|examples|probe|proto|tests|tools|trainer)/[\w./-]*[\w/]"
)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchor(heading):
    """Return the anchor that GitHub and GitLab give a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def runbook_entries():
    return dict(re.findall(r"^### (.+)\n([^\n]*\n(?:- .*\n)*)", RUNBOOK.read_text(), re.MULTILINE))


def alerts():
    files = (ROOT / "deploy/prometheus").glob("*-rules.yml")
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    return {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}


def test_the_runbook_has_a_whole_entry_for_each_verdict_and_alert_and_no_other():
    entries = runbook_entries()
    assert set(entries) == {*Verdict, *alerts()}
    for name, text in entries.items():
        assert re.findall(r"^- \*\*(\w+):\*\* \S", text, re.MULTILINE) == ["Meaning", "Check", "Fix"], name


def test_each_alert_links_to_its_entry_in_the_runbook_beside_the_rules():
    for name, rule in alerts().items():
        assert rule["annotations"]["runbook_url"] == f"file:///etc/prometheus/ccld-runbook.md#{anchor(name)}"
    assert (ROOT / "deploy/prometheus/ccld-runbook.md").read_text() == RUNBOOK.read_text()


def test_the_runbook_links_to_no_other_page_because_it_is_deployed_alone():
    assert [link for link in links(RUNBOOK) if not link.startswith("#")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    def resolves(link):
        path, _, fragment = link.partition("#")
        target = page.parent / path if path else page
        if not fragment or not target.exists():
            return target.exists()
        return fragment in map(anchor, re.findall(r"^#+ (.+)", prose(target), re.MULTILINE))

    assert [link for link in links(page) if not resolves(link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_repository_path_exists(page):
    assert [path for path in REPOSITORY_PATH.findall(page.read_text()) if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in links(ROOT / "README.md")}
    assert [page for page in (ROOT / "docs").rglob("*.md") if page not in linked] == []
