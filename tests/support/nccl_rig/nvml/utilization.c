/* The share of the last sample period in which a kernel was running. */
#include "machine.h"

#define UNSET UINT64_MAX

/* nvmlUtilization_t */
struct utilization {
    unsigned gpu, memory;
};

/* For a GPU of the state file: that of the busiest of its processes that run on the CUDA stand-in. */
static uint64_t of_processes(const struct gpu *gpu) {
    struct host machine;
    uint64_t most = UNSET;
    if (!read_machine(&machine)) return most;
    for (const struct gpu *own = machine.gpus; own < machine.gpus + machine.gpu_count; own++) {
        uint64_t percent = number(own, "utilization", 0);
        for (unsigned i = 0; i < gpu->process_count; i++)
            if (own->process_count && own->pids[0] == gpu->pids[i] && (most == UNSET || percent > most)) most = percent;
    }
    return most;
}

int nvmlDeviceGetUtilizationRates(handle device, struct utilization *rates) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    uint64_t percent = number(&gpu, "utilization", UNSET);
    if (percent == UNSET) percent = of_processes(&gpu);
    if (percent == UNSET) return NOT_SUPPORTED;
    *rates = (struct utilization){(unsigned)percent, 0};
    return SUCCESS;
}
