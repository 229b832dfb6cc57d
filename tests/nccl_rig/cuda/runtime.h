/* The CUDA runtime and driver functions that NCCL calls, over host memory. */
#pragma once

#include "stream.h"

/* The stand-in for a cuda* or cu* function, or null if there is none. */
void *runtime_find(const char *name, bool is_cuda_12);

/* Takes the place of every function that has no stand-in. */
int runtime_reject(const char *name);

/* For Python: queues, or captures, a compute kernel that does nothing for this long. */
EXPORTED void stream_occupy(struct stream *stream, double seconds);
