/* NCCL's kernel, on the CPU. */
#pragma once

#include <stdint.h>

/* Call once, before any launch. `function_ids` is libnccl's ncclDevFuncRowToId. */
void kernel_configure(const int32_t *function_ids, int64_t gpu_clock_offset_ns);

/* Runs one launch to its end, a thread a channel. `arguments` is a struct kernel_arguments.
 * Does nothing if the build has set HAS_KERNELS to 0, for a release whose structures are not known. */
void kernel_run(void *arguments);
