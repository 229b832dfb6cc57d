"""How a job's ranks are arranged, and sets of ranks as seen from one of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Tensor-parallel ranks are adjacent, then come replicas, then stages."""

    model: str  # flat: bare all-reduces and no optimizer; ddp; or grid
    tensor: int
    data: int
    pipeline: int

    def __str__(self):
        return f"{self.tensor}x{self.data}x{self.pipeline}" if self.model == "grid" else f"{self.model}{self.data}"

    @property
    def size(self):
        return self.tensor * self.data * self.pipeline

    def place(self, rank):
        return rank % self.tensor, rank // self.tensor % self.data, rank // (self.tensor * self.data)

    def rank(self, shard, replica, stage):
        return shard % self.tensor + self.tensor * (replica % self.data + self.data * (stage % self.pipeline))

    def groups(self, axis):
        """Those along one axis of `place`."""
        groups = {}
        for rank in range(self.size):
            place = self.place(rank)
            groups.setdefault(place[:axis] + place[axis + 1 :], []).append(rank)
        return list(groups.values())

    def neighbour(self, rank):
        """In the pipeline if there is one, else in the ring of replicas."""
        shard, replica, stage = self.place(rank)
        if self.pipeline == 1:
            return self.rank(shard, replica + 1, stage)
        return self.rank(shard, replica, stage - 1 if stage else 1)


def flat(size):
    return Layout("flat", 1, size, 1)


def ddp(size):
    return Layout("ddp", 1, size, 1)


def grid(tensor, data, pipeline=1):
    return Layout("grid", tensor, data, pipeline)


def nobody(layout, rank):
    return []


def alone(layout, rank):
    return [rank]


def everyone(layout, rank):
    return list(range(layout.size))


def with_neighbour(layout, rank):
    return sorted([rank, layout.neighbour(rank)])


def with_stranger(layout, rank):
    """The other shares no group with it."""
    return sorted([rank, layout.rank(*(index + 1 for index in layout.place(rank)))])


def its_half(layout, rank):
    half = layout.size // 2
    return [other for other in range(layout.size) if (other < half) == (rank < half)]
