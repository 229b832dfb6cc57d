"""A process that is new to the analyzer, with what tells which launch it belongs to."""

from typing import NamedTuple

from ccld_proto.v1 import telemetry_pb2 as wire

from ..schema.text import plain
from .rendezvous import Rendezvous

_MAX_FOLLOWED = 8


class Arrival(NamedTuple):
    number: int
    key: str  # the job's key, by this process's own spelling
    launch: str
    meeting: int
    rendezvous: Rendezvous
    user: str
    tenant: str  # empty unless a node's agent has established it
    follows: tuple[int, ...]
    has_port_key: bool  # its key is made from its port
    born_at: float
    received_at: float
    dead_at: float | None = None
    joined: bool = False  # it has a communicator

    @staticmethod
    def of(identity: wire.Identity, born_at: float, received_at: float) -> "Arrival":
        return Arrival(
            identity.rank,
            plain(identity.job),
            plain(identity.launch),
            identity.meeting,
            Rendezvous.of(identity.rendezvous),
            plain(identity.user),
            "" if identity.own_agent else plain(identity.tenant),
            tuple(identity.follows[:_MAX_FOLLOWED]),
            identity.rendezvous.gives_key,
            born_at,
            received_at,
        )

    def may_be_of(self, tenant: str) -> bool:
        """Return whether the process may be this tenant's. Two tenants' pods can have one uid, name and address."""
        return not (self.tenant and tenant) or self.tenant == tenant

    def is_launched_with(self, other: "Arrival") -> bool:
        same = (self.key, self.launch) == (other.key, other.launch) or self.rendezvous.is_same(other.rendezvous)
        return same and self.may_be_of(other.tenant)
