/* The GPUs of processes that run on the CUDA stand-in, as ../gpu_record.h describes them. */
#pragma once

#include "state.h"

/* Lists them, each with a `utilization` setting. False if STAND_IN_MACHINE is not set. */
INTERNAL bool read_machine(struct host *host);
