"""How a job's ranks are arranged, and the habits of its training script."""

from dataclasses import dataclass

from ccld.simulation.timing import layout as _layout


@dataclass(frozen=True)
class Layout:
    tensor: int
    data: int
    pipeline: int
    gpu: bool  # else gloo: the host does the computing, and blocks in its calls
    schedule: str  # of the pipeline: "plain", "grouped" or "early"
    microbatches: int
    layers: int
    experts: bool  # each layer also uses a second communicator of its tensor group
    lead: int  # how many instructions a host may be ahead of its GPU
    syncs: str  # the host waits for its GPU at each "microbatch", at each "step", or "never"
    side_stream: bool  # early receives do not wait for the computation before them
    fused: bool  # a grouped send and receive are seen to end together
    waits_seen: bool  # on gloo, the probe sees a wait for an asynchronous collective

    @property
    def size(self):
        return self.tensor * self.data * self.pipeline

    def stage(self, rank):
        return rank // (self.tensor * self.data)

    def replica(self, rank):
        return rank // self.tensor % self.data


@dataclass(frozen=True, eq=False)
class Communicator:
    id: int
    name: str
    ranks: tuple[int, ...]


def random_layout(rng, size):
    divisors = [n for n in range(1, 9) if size % n == 0]
    tensor = rng.choice(divisors)
    pipeline = rng.choice([n for n in divisors if size // tensor % n == 0])
    return Layout(
        tensor=tensor,
        data=size // tensor // pipeline,
        pipeline=pipeline,
        gpu=rng.random() < 0.7,
        schedule=rng.choice(["plain", "grouped", "early"]),
        microbatches=rng.randint(1, 4),
        layers=rng.randint(1, min(12, 1 + 256 // size)),
        experts=rng.random() < 0.4,
        lead=rng.choice([3, 12, 60, 300, 1000, 1000]),
        syncs=rng.choice(["microbatch", "step", "step", "never"]),
        side_stream=rng.random() < 0.5,
        fused=rng.random() < 0.5,
        waits_seen=rng.random() < 0.5,
    )


def communicators(layout):
    """For each rank, its communicators by the role that they have in its program."""
    roles, made = [{} for _ in range(layout.size)], []

    def make(name, ranks, their_roles=None):
        if len(ranks) > 1:
            made.append(Communicator(len(made) + 1, f"{name}{ranks[0]}", tuple(ranks)))
            for rank, role in zip(ranks, their_roles or [name] * len(ranks), strict=True):
                roles[rank][role] = made[-1]

    arrangement, width = _layout.Layout(layout.pipeline, layout.data, layout.tensor), layout.tensor * layout.data
    for group in ("world", "model"):
        for ranks in arrangement.members(group).tolist():
            make(group, ranks)
    names = {
        "tensor": ["tensor", "experts"][: 1 + layout.experts],
        "data": ["data", "shards"],
        "pipeline": ["pipeline"] * (layout.schedule != "early"),
    }
    by_first = {group: {ranks[0]: ranks for ranks in arrangement.members(group).tolist()} for group in names}
    for rank in range(layout.size):
        for group, firsts in by_first.items():
            for name in names[group]:
                make(name, firsts.get(rank, ()))
        # NCCL runs a communicator's operations in order, so a receive that is posted early needs one to itself.
        if layout.schedule == "early" and rank + width < layout.size:
            make("forward", [rank, rank + width], ["send forward", "receive forward"])
            make("backward", [rank + width, rank], ["send backward", "receive backward"])
    return roles
