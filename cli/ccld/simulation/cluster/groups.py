"""The process groups that Megatron creates. A communicator's number on a rank is its group's index here, plus 1."""

from typing import NamedTuple

import numpy as np

from ..timing.layout import Array, Layout

# Each group's name, and the layout axes that it spans. Those from TENSOR_AND_CONTEXT on are never used.
GROUPS = {
    "default_pg": "world",
    "DATA_PARALLEL_GROUP": "data",
    "DATA_PARALLEL_GROUP_WITH_CP": "data",
    "MODEL_PARALLEL_GROUP": "model",
    "TENSOR_MODEL_PARALLEL_GROUP": "tensor",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pipeline",
    "TENSOR_AND_DATA_PARALLEL_GROUP": "stage",
    "EMBEDDING_GROUP": "pipeline",  # only the first and last stages
    "TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tensor",
    "EXPERT_TENSOR_PARALLEL_GROUP": "tensor",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "tensor",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": "model",
    "EXPERT_DATA_PARALLEL_GROUP": "data",
}
WORLD, DATA, GRADIENTS, MODEL, TENSOR, PIPELINE, STAGE, EMBEDDING = range(8)
USED = 8


class Groups(NamedTuple):
    members: list[Array]  # for each group, ranks by communicator and local rank
    # By rank and group; -1 where the rank is no member.
    communicator: Array
    local_rank: Array

    def of(self, rank: int, group: int) -> Array:
        return self.members[group][self.communicator[rank, group]]


def groups_of(layout: Layout) -> Groups:
    members = [layout.members(span) for span in GROUPS.values()]
    members[EMBEDDING] = members[EMBEDDING][:, [0, -1]] if layout.stages > 1 else members[EMBEDDING][:0]
    communicator, local_rank = np.full((2, layout.size, len(GROUPS)), -1)
    for group, ranks in enumerate(members):
        communicator[ranks, group], local_rank[ranks, group] = np.indices(ranks.shape)
    return Groups(members, communicator, local_rank)
