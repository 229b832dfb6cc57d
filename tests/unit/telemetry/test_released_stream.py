"""Every later analyzer must accept the stream of a released agent. The file in released/ is never regenerated.

stream-614c195.xz holds every batch that the agent of commit 614c195 sent for a gloo job of three ranks, with the time
at which it arrived. Only the user's name and the folders in paths were replaced. The job ran this:

    for step in range(40):
        time.sleep(3600 if (rank, step) == (1, 30) else 0.1)
        dist.all_reduce(torch.ones(1024))
        optimizer.step()
"""

import lzma

from support.lab import verdict
from support.paths import RELEASED
from support.slowdowns.recordings import Recording, frames, replay


def test_a_released_agents_stream_names_the_stalled_rank():
    batches = list(frames(lzma.decompress((RELEASED / "stream-614c195.xz").read_bytes())))
    *_, (_, job, (diagnosis,)) = replay(Recording(None, batches, [], 1.8e9))
    assert (diagnosis["state"], diagnosis["waiting"]) == ("open", [0, 2])
    assert verdict(diagnosis) == ("not_entered/stalled", [1], [])
    assert diagnosis["culprits"][0]["stack"] == ["<module> (script0.py:9)"]
    assert [(rank.steps, bool(rank.paces)) for rank in job.ranks.values()] == [(30, True)] * 3
    assert job.accounts.pages and all(one.history.windows for one in job.communicators.values())
