"""A simulated job's host names, process ids and communicator ids. They are random, so each run is a new attempt."""

import secrets
import uuid

import numpy as np

from ccld_probe.agent.ranks.node import Details
from ccld_proto.v1 import telemetry_pb2 as wire

from ..cluster.groups import GROUPS, Groups
from ..timing.layout import RANKS_PER_HOST

# How long the ranks appear to have spent starting up before their first step.
_SETTING_UP_NS = 20 * 10**9
_FIRST_PID = 4000


class Launch:
    def __init__(self, groups: Groups, job: str | None) -> None:
        self._groups, self._token = groups, secrets.token_hex(4)
        self.job = job or f"simulated-{self._token}"
        self._rng = np.random.default_rng()
        self.processes, self.readers = self._rng.integers(1, 2**64, (2, len(groups.communicator)), np.uint64)
        self._ids = [self._rng.integers(1, 2**64, len(members), np.uint64).tolist() for members in groups.members]

    def host(self, number: int) -> str:
        return f"sim-{self._token}-{number:04}"

    def gpu(self, rank: int) -> wire.Gpu:
        index, serial = rank % RANKS_PER_HOST, uuid.UUID(int=int(self.processes[rank]) << 64 | int(self.readers[rank]))
        return wire.Gpu(uuid=f"GPU-{serial}", index=index, pci=f"0000:{0x18 + 0x20 * index:02x}:00.0")

    def details(self, rank: int, on_host: int) -> Details:
        groups, update = self._groups, wire.RankUpdate()
        identity = wire.Identity(
            job=self.job,
            launch=self._token,
            name=self.job,
            user="simulator",
            tenant="user:0",
            host_root=True,  # as from a root agent, so that hardware faults lead to a drain
            rank=rank,
            world_size=len(self.processes),
            local_world_size=on_host,
            pid=_FIRST_PID + rank % RANKS_PER_HOST,
            gpu=self.gpu(rank),
        )
        places = zip(GROUPS, groups.communicator[rank].tolist(), groups.local_rank[rank].tolist(), strict=True)
        for group, (name, communicator, local_rank) in enumerate(places):
            if communicator >= 0:
                update.memberships.add(
                    number=group + 1,
                    id=self._ids[group][communicator],
                    local_rank=local_rank,
                    size=groups.members[group].shape[1],
                    name=name,
                    gpu_clock=True,
                )
        return Details(identity, -_SETTING_UP_NS, update.memberships)
