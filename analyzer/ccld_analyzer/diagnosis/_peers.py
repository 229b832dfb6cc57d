"""Which ranks may be compared."""

import networkx

from ..state._job import Communicator, Job

# What a rank did longer ago than this says nothing about the work that it does now.
LATELY_S = 120.0


def pipelines(job: Job, now: float) -> dict[int, int]:
    """For each rank that lately sent or received, a number that it shares with the other stages of its pipeline."""
    graph = networkx.Graph()
    for communicator in job.communicators.values():
        if _is_all_to_all(communicator):
            continue
        for member in communicator.members.values():
            # A send to oneself is part of an all-to-all too.
            if now - member.exchanged_at <= LATELY_S and member.local_rank not in member.peers:
                peers = (communicator.members.get(peer) for peer in member.peers)
                graph.add_edges_from((member.rank.number, peer.rank.number) for peer in peers if peer is not None)
    return {rank: number for number, stages in enumerate(networkx.connected_components(graph)) for rank in stages}


def _is_all_to_all(communicator: Communicator) -> bool:
    """NCCL reports one as sends and receives. Up to three stages also all meet each other."""
    size = communicator.size
    return size > 3 and all(len(member.peers) >= size - 1 for member in communicator.members.values())


def do_the_same_work(communicator: Communicator, pipeline_of: dict[int, int]) -> bool:
    ranks = {member.rank.number for member in communicator.members.values()}
    staged = [pipeline_of[rank] for rank in ranks if rank in pipeline_of]
    return len(ranks) == communicator.size > 1 and len(set(staged)) == len(staged)
