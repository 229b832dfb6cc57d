"""Decides whether ranks meet in one place, although each may spell it in another way."""

from dataclasses import dataclass, field
from typing import Self

from ccld_proto.v1 import telemetry_pb2 as wire

# A host's addresses, and every spelling of it.
_MAX_NAMES, _LONGEST_NAME = 256, 253


@dataclass(slots=True)
class Rendezvous:
    """What one process, or all of an attempt's, know of where they meet. The protocol explains the fields."""

    terms: int = 0
    port: int = 0
    home: int = 0
    names: set[str] = field(default_factory=set)
    short_names: set[str] = field(default_factory=set)  # the first part of each full host name in `names`
    has_address: bool = False

    @classmethod
    def of(cls, reported: wire.Rendezvous) -> Self:
        names = {name[:_LONGEST_NAME] for name in reported.names[:_MAX_NAMES]}
        hosts = {name for name in names if ":" not in name and not name.replace(".", "").isdigit()}
        short_names = {name.partition(".")[0] for name in hosts if "." in name}
        return cls(reported.terms, reported.port, reported.home, names, short_names, hosts != names)

    def is_same(self, other: Self) -> bool:
        """Return whether both are known to be one place. Two hosts may have some of the same names and addresses."""
        if not self.terms or self.terms != other.terms:
            return False
        if self.home and other.home:
            return self.home == other.home
        pairs = (self.names, other.names), (self.names, other.short_names), (self.short_names, other.names)
        return not all(ours.isdisjoint(theirs) for ours, theirs in pairs)

    def may_prove_same(self, other: Self) -> bool:
        """Return whether more evidence may show two places to be one: a connection, or a rank on the store's host."""
        if not self.port or self.terms != other.terms or (self.home and other.home):
            return False
        return not ((self.home and other.has_address) or (other.home and self.has_address))

    def learn(self, other: Self) -> None:
        """Add what another rank of the attempt knows."""
        self.terms = self.terms or other.terms
        if other.terms != self.terms:
            return
        self.port, self.home = other.port, self.home or other.home
        if len(self.names) < _MAX_NAMES:
            self.names |= other.names
            self.short_names |= other.short_names
            self.has_address |= other.has_address
