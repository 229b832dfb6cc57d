"""The series that /metrics gives for jobs and diagnoses."""

from collections import Counter

import numpy as np
import pytest

from ccld_analyzer.schema.report import moment
from support.fleet import FIXED, OF_A_JOB, OF_OTHER_COLLECTORS, Fleet, diagnosis, identities, labels_of
from support.system.scraping import value


def test_a_large_job_has_as_few_series_as_a_small_one_and_keeps_the_same_ones():
    fleet, seen = Fleet(), set()
    for _ in range(3):
        fleet.snapshots.clear()
        fleet.add("large", 16_384)
        seen |= identities(found := fleet.scrape())
    assert len(seen) == len(found) == FIXED - OF_OTHER_COLLECTORS + OF_A_JOB - 4  # no rank is named
    ratios = fleet.snapshots[0].roster.compute_ratio
    assert value(found, "ccld_job_highest_compute_rank") == ratios.argmax()
    assert value(found, "ccld_job_compute_ratio", of="median") == pytest.approx(np.median(ratios), abs=0.001)


def test_thousands_of_culprits_are_one_description_and_hide_no_other_culprit():
    fleet = Fleet()
    fleet.add("large", 16_384, [diagnosis("large", 1, range(0, 16_384, 2), range(1, 2), severity="critical")])
    fleet.add("small", 8, [diagnosis("small", 1, [0, 1, 2, 7])])
    found = fleet.scrape()
    assert Counter(one["job_name"] for one in labels_of(found, "ccld_culprit")) == {"large": 4092, "small": 4}
    assert value(found, "ccld_left_out", kind="culprits") == 8192 - 4092
    large, small = labels_of(found, "ccld_diagnosis_info")
    assert (large["rank"], large["suspect_rank"]) == ("0,2,4,6,8,10,12,14 and 8184 more", "1")
    assert large["host"].endswith(" and 2040 more") and (small["rank"], small["host"]) == ("0-2,7", "small-0")


@pytest.mark.parametrize(("remedy", "hosts"), [("drain_host", ("j-1", "")), ("investigate", ("", "j-1"))])
def test_a_host_whose_port_is_down_is_named_though_its_ranks_are_suspects(remedy, hosts):
    fleet = Fleet()
    fleet.add("j", 16, [diagnosis("j", 1, [], range(8, 16), kind="hardware_fault", cause="link", remedy=remedy)])
    (labels,) = labels_of(fleet.scrape(), "ccld_diagnosis_info")
    assert (labels["host"], labels["suspect_host"], labels["rank"], labels["suspect_rank"]) == (*hosts, "", "8-15")


def test_namesakes_and_attempts_stay_apart_and_only_a_diagnosis_that_ended_its_job_lingers():
    fleet, over = Fleet(), {"state": "resolved", "resolved_at": moment(5), "updated_at": moment(9)}
    past = [diagnosis("a", 1, [0], resolution="job_ended", **over), diagnosis("a", 2, resolution="recovered", **over)]
    fleet.add("a", 2, past, name="train", state="ended")
    fleet.add("a", 2, name="train", attempt=1, world_size=8)
    fleet.add("b", 4, name="train")
    found = fleet.scrape()
    (ended,) = labels_of(found, "ccld_diagnosis_info")
    assert (ended["id"], value(found, "ccld_diagnosis_end_time_seconds")) == ("a-1", 9)
    assert not labels_of(found, "ccld_culprit") + labels_of(found, "ccld_diagnosis_open")
    assert len({one["attempt_id"] for one in [ended, *labels_of(found, "ccld_job_info")]}) == 3
    assert [value(found, "ccld_ranks", state=state) for state in ("running", "unheard")] == [6, 6]


def test_totals_neither_fall_when_a_job_is_forgotten_nor_leap_for_one_from_before_a_restart():
    fleet, totals = Fleet(), []
    for new, old in [(5, 1000), (7, 1010), (None, 1010)]:
        fleet.snapshots.clear()
        fleet.add("old", 1, dropped_records=old, started_at=moment(0))
        if new:
            fleet.add("new", 1, dropped_records=new)
        totals.append(value(fleet.scrape(), "ccld_dropped_records_total"))
    assert totals == [5, 17, 17]
