/* Device memory and pinned memory, which are both the host's. Any thread may call these. */
#pragma once

#include "api.h"

/* cudaMemoryType */
enum memory_kind { PAGEABLE = 0, PINNED = 1, DEVICE = 2 };

enum memory_kind memory_kind_at(const void *address);

/* cudaFree and cudaFreeHost, less their wait for the device. */
int memory_free_now(void *memory);
