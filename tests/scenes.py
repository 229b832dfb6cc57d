"""Job states built by hand, for the engine alone."""

from ccld_analyzer.diagnosis._engine import assess
from ccld_analyzer.state._history import Timing
from ccld_analyzer.state._job import Communicator, Ending, Exchanges, Job, Liveness, Rank
from ccld_analyzer.state._operations import Operation, Trait

NOW = 1000.0


def diagnose(job, now):
    return assess(job, now).findings


class Scene:
    """Every rank has been at rest for `quiet_s`, and communicator 0 holds them all."""

    def __init__(self, size, quiet_s=8.0, gpu=False):
        self.job, self._gpu, self.now = Job("job", world_size=size), gpu, NOW
        for number in range(size):
            self.job.ranks[number] = Rank(number, f"node{number // 2}", heard_at=NOW, quiet_s=quiet_s, resting=True)
        self.ranks = self.job.ranks
        self.world = self.group(range(size))

    def group(self, ranks):
        number = len(self.job.communicators)
        communicator = Communicator(number, len(ranks), f"group{number}", self._gpu)
        return {rank: self.job.join(self.ranks[rank], number, communicator, local) for local, rank in enumerate(ranks)}

    def enter(self, group, ranks, function="all_reduce", started=True, **fields):
        for member in (group[rank] for rank in ranks):
            member.calls = member.submitted = member.calls + 1
            member.started += started
            operation = Operation(function, call=member.calls, sequence=member.calls, started=started, **fields)
            member.pending.append(operation)
            member.last_calls[member.calls] = operation

    def finish(self, group, ranks):
        for member in (group[rank] for rank in ranks):
            member.completed = member.settled_call = member.pending.pop(0).call
            member.rank.operations += 1

    def transfer(self, rank, function, peer, traits=Trait.NONE):
        self.world[rank].pending.append(Operation(function, peer=peer, sequence=1, started=True, traits=traits))
        self.world[rank].peers[peer] = Exchanges(1, 0, 1, 0) if function == "send" else Exchanges(0, 1, 0, 1)

    def kill(self, ranks, ago_s=3.0, exception="", ending=None, signal=0):
        for rank in (self.ranks[number] for number in ranks):
            rank.liveness, rank.liveness_at, rank.signal = Liveness.DEAD, NOW - ago_s, signal
            rank.exception, rank.ending = exception, ending or (Ending.EXCEPTION if exception else Ending.ABRUPT)

    def verdicts(self, now=NOW):
        return [(f"{f.kind}/{f.cause}", list(f.culprits), list(f.suspects)) for f in diagnose(self.job, now)]

    def train(self, groups, compute_s, steps, first_step=0, joined=()):
        """Each step, every rank computes and then enters each of its groups in turn. Clocks start far apart.

        Those that have `joined` step no optimizer.
        """
        if not first_step:
            self._clock, self._idle = dict.fromkeys(self.ranks, 0.0), dict.fromkeys(self.ranks, 0.0)
            self._busy = {member: 0.0 for group in groups for member in group.values()}
        for step in range(first_step + 1, first_step + steps + 1):
            for rank in self.ranks:
                spent = compute_s(rank, step)
                self._clock[rank] += spent
                self._idle[rank] += spent
            for group in groups:
                end = max(self._clock[rank] for rank in group) + 0.002
                for rank, member in group.items():
                    self._busy[member] += end - self._clock[rank]
                    self._clock[rank] = end
                    totals = (int(seconds * 1e9) for seconds in (self._busy[member], self._idle[rank]))
                    timing = Timing(int(end * 1e9) + rank * 10**15, *totals, 0, step * (rank not in joined))
                    member.communicator.history.add(member.local_rank, step, timing, ("all_reduce", 0), self.now, True)


def waiting_for(absent, size=4, traits=Trait.NONE, **options):
    scene = Scene(size, **options)
    scene.enter(scene.world, set(range(size)) - set(absent), traits=traits)
    return scene
