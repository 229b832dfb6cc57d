"""The rule for dead links: TCP or NCCL shows data stuck in flight. A peer that is only late leaves none in flight."""

from collections.abc import Hashable, Iterator

from ...schema.verdicts import Remedy, Verdict
from ...state.answers import Route, Steps
from ...state.hardware import Port
from ...state.job import BrokenLink
from ...state.ranks import Member, Rank
from ..connectivity import clusters, common_ends
from ..finding import Finding, hosts_of
from ..wording import MAX_EVIDENCE_LINES, counted, host_names, listed, located
from .case import Case
from .scene import Scene
from .waits.graph import Wait

# The job may not need a port that went down more than this long before the wait began.
_MAX_LEAD_S = 3.0
_MAX_NOTE_AGE_S = 60.0


def find_dead_links(case: Case) -> list[Finding]:
    if not (case.requests.survey or case.job.broken_links):
        return []
    whole = case.graph.all_entered & ~case.graph.waits_holding(case.among(case.explained))
    overdue = case.graph.select(whole & case.overdue)
    still = [wait for wait in overdue if case.is_still(wait.holders, wait.waited_s)]
    links = [*case.job.broken_links, *_stuck_connections(case)]
    links = links or [link for wait in still for link in _stuck_routes(wait)]
    ends = {rank for link in links for rank in (link.sender, link.receiver)}
    case.explained |= ends
    quiet_s = min((rank.quiet_s for rank in ends), default=0.0)
    # On a congested link one connection can starve while others flow.
    if quiet_s >= case.stall_limit_s and case.is_still(ends, quiet_s):
        return [_finding(case, links, *_blame(links))]
    if not links and (cut_off := [rank for wait in still for rank in wait.holders if _port_down(rank)]):
        case.explained.update(cut_off)
        # The port's host should be drained either way, but only some of its ranks may use that port.
        return [_finding(case, [], set(cut_off), sure=len(set(cut_off)) == 1)]
    return []


def routes(member: Member) -> Iterator[tuple[Route, Steps]]:
    """Yield NCCL's network step counts for each of a member's peers, channels and directions."""
    survey = member.rank.survey
    return (item for item in (survey.routes() if survey else {}).items() if item[0].communicator == member.number)


def _stuck_connections(case: Case) -> Iterator[BrokenLink]:
    """Yield stuck TCP connections between the job's own ranks. A connection to a file server does not count."""
    table = case.job.rank_table
    ranks = table.at(table.is_quiet & ~table.gone & ~table.silent(case.now))
    if not any(rank.survey and rank.survey.stuck for rank in ranks):
        return
    surveys = {rank: survey for rank in ranks if (survey := case.fresh_survey(rank))}
    owners: dict[str, list[tuple[Rank, frozenset[int]]]] = {}
    for rank, survey in surveys.items():
        for address, ports in survey.endpoints().items() if survey.endpoints else ():
            owners.setdefault(address, []).append((rank, ports))
    for rank, survey in surveys.items():
        for stuck in survey.stuck:
            peers = [peer for peer, ports in owners.get(stuck.peer_address, ()) if stuck.peer_port in ports]
            if stuck.address == stuck.peer_address:  # as on loopback, which every host has
                peers = [peer for peer in peers if peer.host == rank.host]
            if len(peers) == 1 and peers[0] is not rank:
                evidence = (
                    f"Rank {rank.number} ({stuck.address}) has {stuck.queued_bytes:,} bytes that rank "
                    f"{peers[0].number} ({stuck.peer_address}) has not acknowledged in {stuck.retries} retries."
                )
                yield BrokenLink(rank, peers[0], evidence, stuck.interface, (stuck.address, stuck.peer_address))


def _stuck_routes(wait: Wait) -> Iterator[BrokenLink]:
    assert wait.communicator is not None
    members, inside = wait.communicator.members, set(wait.holders)
    for receiver in (member for member in members.values() if member.rank in inside):
        for route, received in routes(receiver):
            sender = members.get(route.peer)
            if route.sending or received.posted <= received.moved or not (sender and sender.rank.survey):
                continue
            sent = sender.rank.survey.routes().get(Route(sender.number, receiver.local_rank, route.channel, True))
            ends = f"On channel {route.channel}, rank {sender.rank.number}"
            if sent and sent.moved > received.moved:
                counts = f"has sent {sent.moved} steps, and rank {receiver.rank.number} has received {received.moved}"
                yield BrokenLink(sender.rank, receiver.rank, f"{ends} {counts} and is ready for more.")
            elif sent and sent.peer_wait and sent.moved == received.moved:
                credit = f"waits for rank {receiver.rank.number} to be ready. It is ready, so its message was lost"
                yield BrokenLink(sender.rank, receiver.rank, f"{ends} {credit}.")


def _blame(links: list[BrokenLink]) -> tuple[set[Rank], bool]:
    """Return the ranks to name for these stuck links, and whether they are culprits or only suspects.

    The culprit is the end that several stuck links have in common. Without such an end, every end is a suspect.
    """
    edges: list[tuple[Hashable, Hashable]] = []
    at: dict[Hashable, set[Rank]] = {}
    for link in links:
        ends = link.sender, link.receiver
        # A link's ends are hosts. Within one host they are addresses, and with one address, ranks.
        choices: tuple[tuple[Hashable, Hashable], ...] = ((ends[0].host, ends[1].host), link.addresses, ends)
        edges.append(next((pair for pair in choices if pair[0] != pair[1]), ends))
        for place, rank in zip(edges[-1], ends, strict=True):
            at.setdefault(place, set()).add(rank)
    culprits: set[Rank] = set()
    for cluster in clusters(edges):
        common = common_ends(cluster)
        down = {place for place in frozenset().union(*cluster) if any(map(_port_down, at[place]))}
        # A port that is down is better evidence than a shared end: a healthy host can lie between two dead ones.
        covered = down and not any(map(down.isdisjoint, cluster))
        for place in down if covered else common if len(common) == 1 else ():
            culprits |= at[place]
    return (culprits, True) if culprits else (set().union(*at.values()), False)


def _port_down(rank: Rank) -> Port | None:
    since = rank.moved_at - _MAX_LEAD_S
    return next((port for port in (rank.hardware.ports if rank.hardware else ()) if port.down_at >= since), None)


def port_notes(ranks: list[Rank]) -> Iterator[str]:
    for rank in {rank.host: rank for rank in ranks}.values():
        since = rank.moved_at - _MAX_NOTE_AGE_S
        for port in rank.hardware.ports if rank.hardware else ():
            if port.down_at >= since:
                yield f"Port {port.name} on {rank.host} was active, and is {port.state}."
            elif port.errors_at >= since:
                errors = ", ".join(f"{name} +{count}" for name, count in port.errors)
                yield f"Port {port.name} on {rank.host} has new errors: {errors}."


def _finding(case: Case, links: list[BrokenLink], named: set[Rank], sure: bool) -> Finding:
    ranks = sorted(named, key=lambda rank: rank.number)
    ends = named | {rank for link in links for rank in (link.sender, link.receiver)}
    waits = case.graph.waits_holding(case.among(ends)) | case.graph.waits_lacking(case.among(ends))
    scene = Scene.around(case, ranks, whole if (whole := waits & case.graph.all_entered).any() else waits)
    nics = {link.sender.number: link.interface for link in links if link.interface}
    nics |= {rank.number: port.name for rank in ranks if (port := _port_down(rank))}
    hosts, drain = host_names(ranks), sure or not links
    where = f"The link of {(at := located(ranks))[0].lower()}{at[1:]}" if drain else f"A link between {listed(ranks)}"
    inside = f" in {scene.title}" if scene.wait or case.job.coverage.has_timing else ""
    unsure = ["Nothing shows which of these ranks use a port that is down."] if drain and not sure else []
    pairs = list({frozenset((link.sender, link.receiver)): link.evidence for link in links}.values())
    by_tcp = any(all(link.addresses) for link in links)  # NCCL's steps, which come from rings, have no addresses
    return scene.finding(
        Verdict.DEAD_LINK,
        sure=sure,
        remedy=Remedy.DRAIN_HOST if drain else Remedy.INVESTIGATE,
        fallback_anchor=f"link:{ranks[0].number}",
        seen_by_agents=hosts_of(rank for rank in ranks if by_tcp or _port_down(rank)),
        nics=nics,
        summary=f"{where} carries nothing; {scene.victims}{inside}.",
        evidence=(
            *list(port_notes(ranks))[:MAX_EVIDENCE_LINES],
            *unsure,
            *pairs[:MAX_EVIDENCE_LINES],
            *scene.who_waits,
        ),
        path=scene.path(
            f"Is data stuck between ranks? Yes: on {counted(len(pairs), 'link')}." if links else "Is a port down? Yes.",
            f"Does the evidence point to one end? {f'Yes: {listed(ranks)}' if drain else 'No'}.",
        ),
        action=f"Check the NIC, cable and switch port of {hosts}. If the link does not come back, drain the host."
        if drain
        else f"Test the network between the suspects, on {hosts}, and from each of them to a third host.",
    )
