/* This process's GPU, as NVML shows it. Any thread may call these. */
#pragma once

#include "../gpu_record.h"
#include "api.h"

/* The first call takes one of the machine's GPUs, as making a CUDA context does. */
struct gpu_record *gpu(void);

/* Adds to the numbers of kernels that are running, and of NCCL's that are queued or running. */
void gpu_count_kernels(int running, int unfinished_nccl);

void gpu_sleeps_until(int64_t time_ns);
