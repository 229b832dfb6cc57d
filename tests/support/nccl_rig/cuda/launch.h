/* Launches of kernels and of host functions. */
#pragma once

#include "stream.h"

/* Gives the name of the kernel that is launched by this address. The name must last. */
void launch_name_kernel(const void *function, const char *name);

/* For Python: queues, or captures, a compute kernel that does nothing for this long. */
EXPORTED void stream_occupy(struct stream *stream, double seconds);

/* For torch/: queues, or captures, a kernel that is run(closure). release(closure) follows its last run. Returns a CUDA
 * status. */
EXPORTED int launch_closure(struct stream *handle, void (*run)(void *), void (*release)(void *), void *closure);
