"""Healthy jobs that fool simple rules."""

import signal
import sys

from support.faults.layouts import ddp, flat, grid
from support.faults.trial import prelude
from support.faults.watch import Watch
from support.lab import TIMEOUT_S, free_port, torchrun, wait_for

# A pause is longer than the wait that ccld calls a stall. A lag is shorter, but lets it see the others at rest in an
# operation, which is when it compares their calls. A phase has enough steps to show a straggler.
TIMES = """
PAUSE_S, LAG_S, PHASE = 7, 2.5, 100
def lag(late):
    if rank == late: time.sleep(LAG_S)
"""
TRAINING = "for step in steps(PHASE): job.train()"


def start(lab, layout, body, **options):
    return lab.ranks(layout.size, lab.script(prelude(layout), TIMES, body), **options)


def follow(lab, analyzer, name, processes, sizes, operations):
    """Watches to the end. Each attempt must show all its ranks, and at least so many operations for each."""
    watch = Watch(lambda: analyzer.diagnoses(f"job={name}"))
    assert watch.until(lambda _: None not in [process.poll() for process in processes], TIMEOUT_S), lab.logs()
    for process in processes:
        process.finish()

    def seen():
        jobs = analyzer.jobs(f"job={name}")
        return sorted((job["ranks_seen"], job["world_size"], job["state"]) for job in jobs)

    assert watch.until(lambda _: seen() == [(size, size, "ended") for size in sizes], TIMEOUT_S), seen()
    watch.look()
    for job in analyzer.jobs(f"job={name}"):
        assert job["operations"] >= operations * job["world_size"], job
    return watch


def alarms(watch):
    return [diagnosis for diagnosis in watch.ever if diagnosis["severity"] != "info"]


def check_quiet(*arguments):
    watch = follow(*arguments)
    assert not alarms(watch), str(watch)


# Each has a layout, the fewest operations that a rank makes on average, and a script.
JOBS = {
    "ddp_that_starts_slowly_compiles_evaluates_and_changes_its_batch_size": (
        ddp(4),
        160,
        """
        time.sleep(PAUSE_S)
        job.model = torch.compile(job.model, backend="eager")
        for step in steps(PHASE // 2): job.train()
        with torch.no_grad():
            for step in steps(PHASE + 30):
                loss = job.model.module(torch.randn(8, WIDTH)).mean()
        dist.all_reduce(loss)
        for step in steps(PHASE // 2):
            compute()
            job.train(batch=32)
        for step in steps(60): job.train()
        """,
    ),
    "fsdp2_and_then_tensor_parallelism": (
        ddp(4),
        300,
        """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = dist.device_mesh.init_device_mesh("cpu", (layout.size,))
        def layers(): return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH))
        sharded = fully_shard(layers(), mesh=mesh)
        split = parallelize_module(layers(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        for model in (sharded, split):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in steps(PHASE):
                if step == 50: lag(1)
                model(torch.ones(8, WIDTH)).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        """,
    ),
    "tensor_data_and_pipeline_groups_that_all_pause_together": (
        grid(2, 2, 2),
        500,
        """
        for step in steps(PHASE):
            if step == 30: time.sleep(PAUSE_S)
            if step == 60: lag(5)
            job.train()
        """,
    ),
    "a_pipeline_of_unequal_stages_on_torchs_1f1b_schedule": (
        ddp(3),
        200,
        """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        layer = torch.nn.Linear(WIDTH, WIDTH)
        layer.register_forward_hook(lambda *_: compute(0.2 + 0.1 * rank))
        stage = PipelineStage(layer, rank, layout.size, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for step in range(PHASE // 2):
            batch = torch.randn(8, WIDTH)
            schedule.step(*[batch][: rank == 0], target=batch if stage.is_last else None)
            optimizer.step()
            optimizer.zero_grad()
        """,
    ),
    "uneven_all_to_all_gather_and_scatter": (
        flat(3),
        100,
        """
        everyone = range(layout.size)
        for step in steps(30):
            if step == 10: lag(0)
            dist.all_to_all_single(
                torch.empty(sum(other + 1 for other in everyone) * (rank + 1)),
                torch.ones(sum(other + 1 for other in everyone) * (rank + 1)),
                *[[(other + 1) * (rank + 1) for other in everyone]] * 2,
            )
            if step == 15: lag(1)
            dist.gather_object("x" * 100**rank, [None] * layout.size if rank == 2 else None, dst=2)
            if step == 20: lag(2)
            dist.scatter_object_list([None], ["x" * 100**other for other in everyone] if rank == 1 else None, src=1)
        """,
    ),
    "a_broadcast_root_that_runs_ahead": (
        flat(4),
        10,
        """
        dist.barrier()
        if rank: time.sleep(PAUSE_S)
        works = [dist.broadcast(torch.ones(4), 0, async_op=True) for _ in range(8)]
        if not rank: time.sleep(PAUSE_S)
        assert all(work.wait() for work in works)
        dist.barrier()
        """,
    ),
    "batched_transfers_and_receives_from_any_source": (
        flat(4),
        100,
        """
        for step in steps(40):
            if step == 20: lag(2)
            both = [(dist.isend, (rank + 1) % 4), (dist.irecv, (rank - 1) % 4)]
            for work in dist.batch_isend_irecv([dist.P2POp(call, torch.ones(4), peer) for call, peer in both]):
                work.wait()
        for step in steps(20):
            if step == 10: lag(3)
            if rank: dist.send(torch.ones(1), 0)
            else: assert {dist.recv(torch.ones(1)) for _ in range(3)} == {1, 2, 3}
            dist.barrier()
        early = None if rank else dist.irecv(torch.ones(1))
        time.sleep(PAUSE_S)
        if rank == 2: dist.send(torch.ones(1), 0)
        if early: early.wait()
        dist.barrier()
        """,
    ),
    # Only the last rank has work, so only it would queue behind other tests, and ccld would rightly report that.
    "ddp_join_with_uneven_inputs": (
        ddp(4),
        150,
        """
        import contextlib, os
        with contextlib.suppress(PermissionError): os.nice(-15)
        with job.model.join():
            for step in steps((20, 30, 40, 50 + PHASE)[rank]):
                if step == 80: lag(3)
                job.train()
        """,
    ),
    "groups_made_and_destroyed_in_a_loop": (
        flat(4),
        60,
        """
        for step in steps(PHASE):
            if step == 50: lag(0)
            members = [other for other in range(4) if other != step % 4]
            group = dist.new_group(members)
            if rank in members:
                dist.all_reduce(torch.ones(step + 1), group=group)
            dist.barrier()
            if rank in members:
                dist.destroy_process_group(group)
        """,
    ),
    "ranks_that_exit_cleanly_at_different_times": (
        ddp(4),
        20,
        """
        pair = dist.new_group([0, 1])
        for step in steps(20): job.train()
        dist.barrier()
        if rank == 2: dist.destroy_process_group()
        if rank < 2:
            for step in steps(40): dist.all_reduce(torch.ones(4), group=pair)
        if rank == 0: time.sleep(PAUSE_S)
        """,
    ),
    "asynchronous_collectives_on_two_groups_in_opposite_order": (
        flat(3),
        80,
        """
        groups = [dist.new_group(), dist.new_group()]
        for step in steps(40):
            works = []
            for group in groups if rank else reversed(groups):
                works.append(dist.all_reduce(torch.ones(4), group=group, async_op=True))
                if step == 20 and len(works) == 1: time.sleep(PAUSE_S)
            assert all(work.wait() for work in works)
        """,
    ),
}


def a_server_may_be_idle_past_hang_after(lab, cluster):
    body = """
        for request in steps(20):
            if request == 10: time.sleep(PAUSE_S + 2)
            job.train()
    """
    variables = cluster.admit()
    processes = start(lab, flat(2), body, CCLD_HANG_AFTER=3, **variables)
    check_quiet(lab, cluster.analyzer, variables["CCLD_JOB"], processes, [2], 20)


def two_jobs_on_a_node_may_have_one_name(lab, cluster):
    variables = cluster.admit()
    pausing = "for step in steps(20): job.train()\ntime.sleep(PAUSE_S)\ndist.barrier()"
    processes = start(lab, ddp(2), TRAINING, **variables) + start(lab, flat(2), pausing, **variables)
    check_quiet(lab, cluster.analyzer, variables["CCLD_JOB"], processes, [2, 2], 20)


def a_job_may_be_requeued(lab, cluster):
    slurm = {"SLURM_JOB_ID": 8841, "SLURM_STEP_ID": 0, "CCLD_RING_DIR": cluster.lab.rings, "port": free_port()}
    first = start(lab, ddp(3), "for step in steps(): job.train()", **slurm)
    wait_for(lambda: [job["operations"] > 90 for job in cluster.analyzer.jobs("job=slurm-8841.0")] == [True], lab.logs)
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):  # so that it reaches all of them at once
        for process in first:
            process.send_signal(number)
    for process in first:
        process.finish(-signal.SIGTERM)
    second = start(lab, ddp(3), TRAINING, SLURM_RESTART_COUNT=1, **slurm)
    check_quiet(lab, cluster.analyzer, "slurm-8841.0", second, [3, 3], 30)


def a_job_may_be_restarted_by_its_launcher(lab, cluster):
    script = lab.script("""
        import os, torch, torch.distributed as dist
        from support.faults.training import meet, start_together, steps
        start_together()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        # Each attempt meets under its own prefix, or gloo may read the previous one's addresses.
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
        for step in steps(40):
            dist.all_reduce(torch.ones(4))
        if attempt == "0":
            meet("restarting")
            os._exit(1)
    """)
    variables = cluster.admit()
    launcher = lab.probed(torchrun(2, "--max-restarts", 1, script), **variables)
    check_quiet(lab, cluster.analyzer, variables["CCLD_JOB"], [launcher], [2, 2], 40)


def workers_may_be_spawned_with_no_rank_variable(lab, cluster):
    script = lab.script(f"""
        import multiprocessing, torch, torch.distributed as dist
        from support.faults.training import steps
        def work(rank, ready):
            ready.wait()
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            for step in steps(100):
                dist.all_reduce(torch.ones(4))
        if __name__ == "__main__":
            ready = multiprocessing.get_context("spawn").Barrier(2)
            torch.multiprocessing.spawn(work, [ready], nprocs=2)
    """)
    variables = cluster.admit()
    parent = lab.probed([sys.executable, script], **variables)
    check_quiet(lab, cluster.analyzer, variables["CCLD_JOB"], [parent], [2], 100)


# Each of these runs its own jobs, and asserts that they raise no alarm.
SCENES = (a_server_may_be_idle_past_hang_after, two_jobs_on_a_node_may_have_one_name, a_job_may_be_requeued)
LAUNCHED_SCENES = (a_job_may_be_restarted_by_its_launcher, workers_may_be_spawned_with_no_rank_variable)
