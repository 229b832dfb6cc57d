/* One channel's part of a ring collective. Both calls return early if the communicator is aborted. */
#pragma once

#include "nccl_layout.h"

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE };

void run_collective(struct communicator *comm, int channel_id, enum collective collective, enum protocol protocol,
                    const struct collective_work *work);

void run_multi_root_broadcast(struct communicator *comm, int channel_id, enum protocol protocol,
                              const struct multi_root_work *works, size_t work_count);
