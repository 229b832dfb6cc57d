/* The CUDA runtime and driver functions that NCCL calls, over host memory. */
#pragma once

/* The stand-in for a cuda* or cu* function, or null if there is none. */
void *runtime_find(const char *name);

/* Takes the place of every function that has no stand-in. */
int runtime_reject(const char *name);
