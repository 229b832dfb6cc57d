"""Each fault: what it does in each step, and the right verdict.

A script sees `burdens`, its `rank`, `layout` and `step`, and `work`, the rank's computation.
"""

from dataclasses import dataclass

from .jobs import STEP_S

# From the onset to the verdict, with steps of STEP_S.
PROMPT_S, FAINT_S, SHIFTING_S = 20, 35, 30
# A straggler under the first factor is faint, and one from the second on is plain.
CLEAR_FACTOR, PLAIN_FACTOR = 1.1, 1.3


@dataclass(frozen=True)
class Cap:
    rank: int
    megabits_per_s: int
    way: str  # out, in or both

    def apply(self, network):
        for inbound in {"out": [False], "in": [True], "both": [False, True]}[self.way]:
            network.cap(self.rank, self.megabits_per_s, inbound=inbound)


@dataclass(frozen=True)
class Fault:
    name: str
    family: str  # those that are scored together
    kind: str | None  # class/cause
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    limit_s: float | None = None
    script: str = "pass"  # one line, run before each step from the onset on
    prologue: str = ""  # runs before init_process_group
    excess: float | None = None  # the slowest rank's added computation, as a share of the usual, where it is steady
    cap: Cap | None = None
    network: bool = False  # a namespace for each rank
    second_node: tuple[int, ...] = ()  # these ranks have an agent of their own
    hog: bool = False  # another process spins on the first core


def straggler(factor, *ranks, loader=False):
    """Slow all through its computation, or else in one delay as it loads its batch."""
    delay = f"time.sleep({(factor - 1) * STEP_S:.4f})" if loader else f"work.stretch = {factor}"
    family = "under 10%" if factor < CLEAR_FACTOR else "10% to 30%" if factor < PLAIN_FACTOR else "30% or more"
    return Fault(
        f"{'loader' if loader else 'straggler'}-{factor}x-rank{_listed(ranks)}",
        f"straggler, {family}",
        "computation_slow/straggler",
        tuple(sorted(ranks)),
        limit_s=FAINT_S if factor < CLEAR_FACTOR else PROMPT_S,
        script=f"if rank in {ranks}: {delay}",
        excess=factor - 1,
    )


def capped_link(rank, megabits_per_s, way="out", *, in_a_pair=False):
    """In a job of two ranks, nothing tells one end of the link from the other."""
    return Fault(
        f"link-{megabits_per_s}Mbit-{way}-rank{rank}",
        "capped link",
        "communication_slow/link",
        *(((), (0, 1)) if in_a_pair else ((rank,), ())),
        limit_s=PROMPT_S,
        cap=Cap(rank, megabits_per_s, way),
        network=True,
    )


def mixed(computation, link):
    """A straggler and a capped link, on one rank or on two."""
    return Fault(
        f"mixed-{computation.name}-{link.name}",
        "mixed",
        "mixed_slow/straggler",
        tuple(sorted({*computation.culprits, *link.culprits})),
        limit_s=PROMPT_S,
        script=computation.script,
        cap=link.cap,
        network=True,
    )


def collections_in_turn(milliseconds, every):
    """Every so many steps, the next rank collects."""
    return Fault(
        f"gc-{milliseconds}ms-every{every}",
        "garbage collection",
        "computation_slow/gc",
        limit_s=SHIFTING_S,
        script=f"if step % ({every} * layout.size) == {every} * rank: gc.collect()",
        prologue=f"objects = heap({milliseconds / 1000})",
    )


def too_few_cores(*ranks, on_cpu=0.4, hog=False):
    """One host's ranks do real work, each on its own core until they all get the first."""
    return Fault(
        f"{'hog' if hog else 'one_core'}-rank{_listed(ranks)}",
        "too few cores",
        "computation_slow/cpu_contention",
        suspects=tuple(sorted(ranks)),
        script=f"if rank in {ranks}: pin(0)",
        prologue=f"if rank in {ranks}: work.on_cpu = {on_cpu}; pin(rank)",
        second_node=ranks,
        hog=hog,
    )


def uneven_lengths(distribution):
    return Fault(
        f"uneven-{distribution}",
        "uneven lengths",
        "computation_slow/workload_imbalance",
        limit_s=SHIFTING_S,
        script=f"work.stretch = sequence_length({distribution!r}, layout.place(rank)[1], step)",
    )


def heavy_stage(job, stage, factor):
    ranks = tuple(rank for rank in range(job.layout.size) if job.layout.place(rank)[2] == stage)
    return Fault(
        f"stage{stage}-{factor}x",
        "heavy stage",
        "computation_slow/workload_imbalance",
        suspects=ranks,
        limit_s=SHIFTING_S,
        script=f"if rank in {ranks}: work.stretch = {factor}",
        excess=factor - 1,
    )


def healthy(*, network=False):
    return Fault("healthy" + "-on_a_network" * network, "healthy", None, network=network)


def _listed(ranks):
    return "+".join(map(str, ranks))
