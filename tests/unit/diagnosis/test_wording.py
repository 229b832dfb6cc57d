import pytest

from ccld_analyzer.diagnosis.wording import host_names, listed, located
from ccld_analyzer.state.job import Coverage, Job
from support.scenes import NOW, Scene, diagnose


def ranks(known, unknown=0):
    job = Job("job")
    for number in known:
        job.add_rank(number, f"node{number}")
    for key in range(100, 100 + unknown):
        job.add_rank(key).has_number = False
    return list(job.ranks.values())


@pytest.mark.parametrize(
    ("known", "unknown", "phrase"),
    [
        ([2], 0, "rank 2"),
        ([0, 1, 2, 3, 7], 0, "ranks 0-3, 7"),
        ([], 1, "an unknown rank"),
        ([], 3, "3 unknown ranks"),
        ([99], 1, "rank 99 and an unknown rank"),
        ([0, 1], 2, "ranks 0, 1 and 2 unknown ranks"),
    ],
)
def test_a_rank_without_a_number_is_printed_as_unknown(known, unknown, phrase):
    assert listed(ranks(known, unknown)) == phrase
    assert located(ranks(known, unknown)).startswith(phrase.capitalize())


def test_a_long_list_of_hosts_says_how_many_are_left_out():
    assert host_names(ranks([1], unknown=1)) == "its host, node1"
    assert host_names(ranks(range(10))).endswith("node7 and 2 more")


@pytest.mark.parametrize("coverage", [Coverage(), Coverage._make(False for _ in Coverage._fields)])
@pytest.mark.parametrize("fault", ["late", "dead", "mismatch", "deadlock"])
def test_no_sentence_of_a_finding_shows_the_key_of_an_unknown_rank(fault, coverage):
    scene = Scene(2)
    scene.job.coverage, scene.ranks[1].has_number, scene.ranks[1].number = coverage, False, 777
    scene.ranks[777] = scene.ranks[1]
    if fault == "deadlock":
        scene.transfer(0, "send", 1)
        scene.transfer(1, "send", 0)
    else:
        scene.enter(scene.world, [0])
    if fault == "dead":
        scene.kill([1], exception="KeyError")
    if fault == "mismatch":
        scene.enter(scene.world, [1], function="all_gather")
    del scene.ranks[1]
    (finding,) = diagnose(scene.job, NOW)
    text = " ".join([finding.summary, *finding.evidence, *finding.path, finding.action])
    assert 777 in finding.named and "unknown rank" in text and "777" not in text
