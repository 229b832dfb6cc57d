/* One channel's part of a ring collective. Both calls return early if the communicator is aborted. */
#pragma once

#include "nccl_layout.h"
#include "reduction.h"

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE };

/* One of NCCL's device functions. Those that do not reduce work on INT8. */
struct function {
    enum collective collective;
    enum protocol protocol;
    enum operation operation;
    enum element_type type;
};

void run_collective(struct communicator *comm, int channel_id, struct function function,
                    const struct collective_work *work);

void run_multi_root_broadcast(struct communicator *comm, int channel_id, enum protocol protocol,
                              const struct multi_root_work *works, size_t work_count);
