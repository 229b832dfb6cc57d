"""Jobs that need nearly all the threads and descriptors that they may have."""

import os

import pytest

from support.lab import wait_for

COUNTS = """
    import threading
    def threads(): return len(os.listdir("/proc/self/task"))
"""


def test_a_destroyed_group_is_closed_before_the_job_goes_on(lab):
    body = """
    import gc
    gc.disable()
    uses = [
        lambda group: dist.all_reduce(torch.ones(4), group=group, async_op=True).wait(),
        lambda group: dist.all_reduce(torch.ones(4), group=group, async_op=True).get_future().wait(),
        lambda group: dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2), group=group),
    ]
    def sockets():
        return sum(os.path.realpath(f"/proc/self/fd/{n}").count("socket:") for n in os.listdir("/proc/self/fd"))
    dist.barrier()
    before = sockets()
    for turn in range(90):
        group = dist.new_group()
        uses[turn % 3](group)
        dist.destroy_process_group(group)
        del group
        assert sockets() <= before, turn
        assert threading.active_count() <= 2, turn
    dist.barrier()
    """
    for process in lab.gloo_job(2, COUNTS + body, CCLD_RUN="test"):
        assert not process.finish().said


def test_many_groups_share_a_few_threads_and_each_end_is_seen(lab):
    body = """
    groups = [dist.new_group() for _ in range(12)]
    if rank:
        while not os.path.exists("posted"): time.sleep(0.01)
    # The first group's stays unfinished, and must not hide the ends of the others.
    works = [dist.all_reduce(torch.ones(4), group=group, async_op=True) for group in groups[rank:]]
    assert threading.active_count() <= 5
    open("posted", "w").close()
    for work in works[1 - rank:]: work.get_future().wait()
    print("resting", flush=True)
    time.sleep(600)
    """
    first, _ = lab.gloo_job(2, COUNTS + body, CCLD_RUN="test")
    first.until("resting|Error")
    assert "Error" not in first.err
    wait_for(lambda: lab.read_rings()[0].communicators["completed"].tolist() == [0, 0] + [1] * 11, lab.logs)


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a user with no other process")
@pytest.mark.parametrize("limited_from_the_start", [True, False])
def test_a_job_may_have_every_thread_that_ulimit_allows(lab, limited_from_the_start):
    body = f"""
    import resource
    def limit(spare): resource.setrlimit(resource.RLIMIT_NPROC, (own_threads + spare, 1000))
    own_threads = threads()
    os.setuid({100_000 + os.getpid()} + {limited_from_the_start} * 5_000_000)
    limit(8 if {limited_from_the_start} else 900)
    dist.all_reduce(torch.ones(4), async_op=True).wait()
    limit(8)
    group = dist.new_group()  # which takes three
    dist.all_reduce(torch.ones(4), group=group, async_op=True).wait()
    for _ in range(5): threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    try:
        threading.Thread(target=print).start()
    except RuntimeError:
        print("the limit holds", flush=True)
    os._exit(0)
    """
    (process,) = lab.gloo_job(1, COUNTS + body, CCLD_RUN="test")
    assert process.finish().out == "the limit holds\n"
    assert ["threads of its limit" in line for line in process.said] == [True]
