import difflib
import re

import pytest

from support.lab import TRAIN
from support.trainer.dcp_ranks import on_ranks

EXAMPLES = TRAIN.parent


@pytest.mark.parametrize("name", ["text", "video"])
def test_an_example_learns_and_is_within_ten_lines_of_its_plain_version(lab, name):
    scripts = [EXAMPLES / f"{name}_{version}.py" for version in ("plain", "dcp")]
    changes = difflib.SequenceMatcher(None, *(script.read_text().splitlines() for script in scripts)).get_opcodes()
    assert sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in changes if kind != "equal") <= 10
    for script in scripts:
        first, _ = (rank.finish() for rank in lab.ranks(2, script, XDG_CACHE_HOME=lab.folder))
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", first.out)]
        assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("size", [2, 3])
def test_the_video_example_with_its_captions_is_its_plain_version(lab, size):
    for found in on_ranks(lab, size, "support.trainer.dcp_video", "under_each_wrapper()"):
        assert len(found) == 3
        for how, (gradient, loss, ranks, samples) in found.items():
            assert gradient < 1e-5 and loss < 1e-5 and ranks > 1 and samples > 1, how
