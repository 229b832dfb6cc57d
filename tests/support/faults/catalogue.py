"""Each fault: a training script, who goes wrong, and the right verdict.

A script sees torch, `training`, `mishaps`, its `rank` and `layout`, and `job`, the trainer for that layout.
"""

from collections.abc import Callable
from dataclasses import dataclass

from . import sabotage
from .layouts import alone, ddp, everyone, flat, grid, its_half, nobody, with_neighbour, with_stranger

GRIDS = (grid(2, 2), grid(2, 3), grid(2, 2, 2))
PIPELINES = (grid(1, 1, 4), grid(1, 2, 2), grid(1, 2, 3), grid(2, 2, 2))
ONE_GROUP = (flat(3), flat(5), flat(8), ddp(3), ddp(4), ddp(6))
ANY = (flat(2), flat(4), ddp(3), ddp(4), ddp(6), grid(1, 1, 4), *GRIDS)
# Three replicas or more, so that one of them is a strict minority.
WITH_MAJORITY = (*ONE_GROUP, grid(2, 3))
EVEN = (flat(2), flat(4), ddp(4), ddp(6))


@dataclass(frozen=True)
class Fault:
    script: str
    kind: str | tuple[str, ...]  # class/cause, or several where the cause is a matter of opinion
    severity: str | None
    layouts: tuple = ANY
    # Each takes the layout and the trial's chosen rank, and gives ranks.
    faulty: Callable = alone
    culprits: Callable = alone
    suspects: Callable = nobody
    remedy: str | None = None
    in_stack: str | None = None  # a function in each culprit's stack
    in_evidence: str | None = None
    prologue: str = ""  # runs before init_process_group
    sabotage: Callable | None = None  # done to the job from outside, while its ranks `hold`
    # network: a host for each rank; second_node: the faulty ranks have an agent of their own;
    # fresh: ranks are not forks; hang_after: no verdict is due before --hang-after
    needs: str | None = None

    @property
    def kinds(self):
        return (self.kind,) if isinstance(self.kind, str) else self.kind


def instead_of_a_step(mishap):
    return f"""
    for step in steps():
        if strikes(step):
            {mishap}
        job.train()
    """


def odd_call(usual, odd):
    return f"""
    for step in steps():
        job.train()
        if strikes(step):
            {odd}
        else:
            {usual}
    """


def stall(script, in_stack="load_batch", **details):
    return Fault(script, "not_entered/stalled", "warning", in_stack=in_stack, **details)


def mismatch(script, what, layouts=ONE_GROUP, **details):
    return Fault(script, f"inconsistent/{what}_mismatch", "critical", layouts, remedy="fix_code", **details)


def checkpoint(save):
    return Fault(instead_of_a_step(f"{save}()"), "not_entered/busy", "info", in_stack=save)


def deadlocked_pair(call):
    script = instead_of_a_step(f"dist.{call}(torch.ones(WIDTH), sum(faulty) - rank)")
    ranks = {"faulty": with_neighbour, "culprits": nobody, "suspects": with_neighbour}
    return Fault(script, "inconsistent/deadlock", "critical", PIPELINES, remedy="fix_code", **ranks)


UNTIL_SABOTAGED = """
    for step in steps():
        hold(step)
        job.train()
    """

FAULTS = {
    "stalls": stall(instead_of_a_step("load_batch()"), layouts=(flat(2), *ONE_GROUP)),
    "stalls_among_groups": stall(instead_of_a_step("load_batch()"), layouts=(*GRIDS, *PIPELINES)),
    "two_stall": stall(instead_of_a_step("load_batch()"), layouts=GRIDS, faulty=with_stranger, culprits=with_stranger),
    # As on a GPU, where a waiting rank burns as much CPU as a stuck one.
    "spins": stall(
        """
        for step in steps():
            if strikes(step):
                spin_until(lambda: False)
            if step == FAULT_STEP:
                spin_until(dist.all_reduce(torch.ones(1), async_op=True).is_completed)
            job.train()
        """,
        "spin_until",
        layouts=(flat(3), ddp(3), ddp(4)),
    ),
    # Its last all-reduce completes, but the callback that would say so cannot run.
    "holds_the_gil": stall(
        """
        for step in steps():
            loss = dist.all_reduce(torch.ones(1), async_op=True)
            if strikes(step):
                hold_gil()
            loss.wait()
            job.train()
        """,
        "hold_gil",
    ),
    "is_stopped": Fault(
        instead_of_a_step("os.kill(os.getpid(), signal.SIGSTOP)"), "not_entered/frozen", "warning", in_stack="<module>"
    ),
    "is_killed": Fault(
        instead_of_a_step("os.kill(os.getpid(), signal.SIGKILL)"),
        "not_entered/exited",
        "critical",
        in_evidence="SIGKILL",
    ),
    "raises": Fault(
        instead_of_a_step("raise KeyError('bad sample')"), "not_entered/exited", "critical", in_evidence="KeyError"
    ),
    # A victim's clean-up drops the other transfer of its batch, after the one that failed.
    "raises_in_a_ring": Fault(
        """
        def exchange():
            both = [(dist.isend, (rank + 1) % layout.size), (dist.irecv, (rank - 1) % layout.size)]
            for work in dist.batch_isend_irecv([dist.P2POp(call, torch.ones(4), peer) for call, peer in both]):
                work.wait()
        try:
            for step in steps():
                if strikes(step):
                    raise KeyError("bad sample")
                exchange()
        finally:
            dist.destroy_process_group()
        """,
        "not_entered/exited",
        "critical",
        (flat(3), flat(4), flat(6)),
        in_evidence="KeyError",
    ),
    "is_terminated": Fault(
        instead_of_a_step("os.kill(os.getpid(), signal.SIGTERM)"),
        "not_entered/exited",
        "critical",
        ONE_GROUP,
        in_evidence="SIGTERM",
    ),
    "raises_and_blocks": stall(
        """
        try:
            for step in steps():
                if strikes(step):
                    raise KeyError("bad sample")
                job.train()
        finally:
            clean_up()
        """,
        "clean_up",
    ),
    # Its peers hang if a model still holds the group. If not, its sockets close and they die, while it lives on.
    "raises_destroys_and_blocks": Fault(
        """
        try:
            for step in steps():
                if strikes(step):
                    raise KeyError("bad sample")
                job.train()
        except KeyError:
            job.replicas = None
            dist.destroy_process_group()
            clean_up()
        """,
        ("not_entered/stalled", "not_entered/exited"),
        None,
        ONE_GROUP,
        in_stack="clean_up",
    ),
    "is_late_for_init": Fault(
        "",
        "not_entered/never_joined",
        "warning",
        (flat(2), flat(3), flat(4)),
        in_stack="load_batch",
        prologue="if strikes(): load_batch()",
        needs="fresh",
    ),
    "is_late_for_a_group": Fault(
        """
        for step in steps(FAULT_STEP):
            job.train()
        if strikes():
            load_batch()
        dist.barrier(dist.new_group())
        """,
        "not_entered/never_joined",
        "warning",
        in_stack="load_batch",
    ),
    "saves_by_writing": checkpoint("save_by_writing"),
    "saves_in_a_child": checkpoint("save_in_child"),
    "saves_in_memory": checkpoint("save_in_memory"),
    "runs_out_of_data": mismatch(
        """
        for step in steps():
            if strikes(step):
                break
            job.train()
        dist.barrier()
        """,
        "op",
    ),
    # With buffers, DDP's forward pass begins with a broadcast.
    "evaluates_alone": mismatch(
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(WIDTH))
        for step in steps():
            model(torch.randn(8, WIDTH)).sum().backward()
            if strikes(step):
                with torch.no_grad():
                    model.eval()(torch.randn(8, WIDTH))
            dist.barrier()
        """,
        "op",
        (ddp(3), ddp(4), ddp(6)),
    ),
    "saves_shards_alone": mismatch(
        """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(24, 24), mesh=dist.device_mesh.init_device_mesh("cpu", (layout.size,)))
        for step in steps():
            model(torch.randn(8, 24)).sum().backward()
            if strikes(step):
                torch.save(model.weight.full_tensor(), "checkpoint")
            dist.barrier()
        """,
        "op",
        (ddp(3), ddp(4)),
    ),
    # Its next gradients pair with the others' last ones and succeed, until it comes to the barrier a step early.
    "skips_a_backward_pass": mismatch(
        """
        for step in steps():
            job.train(backward=not strikes(step))
            if step % 8 == 7:
                dist.barrier()
        """,
        "op",
    ),
    "has_another_size": mismatch(
        odd_call(
            "dist.all_reduce(torch.ones(1024), group=job.replicas)",
            "dist.all_reduce(torch.ones(4096), group=job.replicas)",
        ),
        "size",
        WITH_MAJORITY,
    ),
    "has_another_dtype": mismatch(
        odd_call(
            "dist.all_reduce(torch.ones(1024), group=job.replicas)",
            "dist.all_reduce(torch.ones(1024).half(), group=job.replicas)",
        ),
        "dtype",
        WITH_MAJORITY,
    ),
    # The bytes agree, so the job goes on, with one wrong sum.
    "has_int32_once": mismatch(
        odd_call(
            "dist.all_reduce(torch.ones(4), group=job.replicas)",
            "dist.all_reduce(torch.ones(4).int(), group=job.replicas)",
        ),
        "dtype",
        WITH_MAJORITY,
    ),
    "has_another_root": mismatch(
        odd_call(
            "dist.broadcast(torch.ones(4), group=job.replicas, group_src=0)",
            "dist.broadcast(torch.ones(4), group=job.replicas, group_src=1)",
        ),
        "root",
        WITH_MAJORITY,
    ),
    "half_branch": mismatch(
        instead_of_a_step("dist.barrier()"), "op", EVEN, faulty=its_half, culprits=nobody, suspects=everyone
    ),
    "swaps_two_groups": Fault(
        """
        groups = [dist.new_group(group_desc=name) for name in ("gradients", "metrics")]
        for step in steps():
            job.train()
            for group in reversed(groups) if strikes(step) else groups:
                dist.all_reduce(torch.ones(4), group=group)
        """,
        "inconsistent/deadlock",
        "critical",
        (*ONE_GROUP, grid(2, 2)),
        remedy="fix_code",
    ),
    "both_send": deadlocked_pair("send"),
    "both_receive": deadlocked_pair("recv"),
    "posts_a_receive_and_stalls": stall(
        instead_of_a_step("prefetched = dist.irecv(torch.ones(WIDTH), layout.neighbour(rank)); load_batch()"),
        layouts=(flat(3), ddp(4), grid(2, 2), *PIPELINES),
    ),
    "all_stall": Fault(
        instead_of_a_step("load_batch()"),
        "not_entered/all_stalled",
        "critical",
        (ddp(3), ddp(4), *GRIDS),
        faulty=everyone,
        culprits=nobody,
        needs="hang_after",
    ),
    # The cut comes between two steps, so both of its neighbours in the next all-reduce are left with stuck data.
    "loses_its_link": Fault(
        UNTIL_SABOTAGED,
        "hardware_fault/link",
        "warning",
        (flat(3), flat(5), ddp(4), ddp(6), grid(2, 2)),
        remedy="drain_host",
        sabotage=sabotage.cut_off,
        needs="network",
    ),
    "loses_one_path": Fault(
        UNTIL_SABOTAGED,
        "hardware_fault/link",
        "warning",
        (flat(2), flat(4), ddp(4), grid(1, 1, 4)),
        faulty=with_neighbour,
        culprits=nobody,
        suspects=with_neighbour,
        sabotage=sabotage.cut_between,
        needs="network",
    ),
    "loses_its_agent": Fault(
        UNTIL_SABOTAGED,
        "undetermined/telemetry_missing",
        "warning",
        (*EVEN, *GRIDS),
        faulty=its_half,
        culprits=nobody,
        sabotage=sabotage.kill_agent,
        needs="second_node",
    ),
    "loses_its_host": Fault(
        UNTIL_SABOTAGED,
        "hardware_fault/host",
        "warning",
        (*EVEN, *GRIDS),
        faulty=its_half,
        culprits=nobody,
        suspects=its_half,
        sabotage=sabotage.freeze_node,
        needs="second_node",
    ),
}
