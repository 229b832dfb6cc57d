/* One channel's part of a batch of sends and receives. Returns early if the communicator is aborted. */
#pragma once

#include "nccl_layout.h"

void run_p2p(struct communicator *comm, int channel_id, const struct p2p_work *works, size_t work_count);
