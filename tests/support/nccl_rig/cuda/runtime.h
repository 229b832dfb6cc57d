/* Finds the stand-ins for CUDA's functions by name. */
#pragma once

#include "api.h"

/* What NCCL gets for a cuda* function, or null if there is no stand-in. */
void *runtime_find(const char *name, bool is_cuda_12);

/* Takes the place of every function that has no stand-in. */
int runtime_reject(const char *name);
