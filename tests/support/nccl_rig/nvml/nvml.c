/* A libnvidia-ml.so.1 for NCCL and for pynvml: the GPUs and their processes. state.h says how a test sets them. */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "state.h"

/* nvmlPciInfo_t */
struct pci_info {
    char short_bus_id[16];
    unsigned domain, bus, device;
    unsigned unused[2];
    char bus_id[32];
};
_Static_assert(offsetof(struct pci_info, bus_id) == 36 && sizeof(struct pci_info) == 68, "nvmlPciInfo_t");

/* nvmlProcessInfo_t */
struct process_info {
    unsigned pid;
    uint64_t memory_bytes;
    unsigned gpu_instance, compute_instance;
};
_Static_assert(sizeof(struct process_info) == 24, "nvmlProcessInfo_t");

int nvmlInit_v2(void) {
    struct host host;
    return enter_driver(__func__, &host);
}

int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags UNUSED) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status UNUSED) { return "error in the NVML stand-in"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    struct host host;
    int status = enter_driver(__func__, &host);
    if (status == SUCCESS) *count = host.gpu_count;
    return status;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *device) {
    struct host host;
    int status = read_host(&host);
    if (status != SUCCESS) return status;
    if (index >= host.gpu_count) return INVALID_ARGUMENT;
    struct gpu gpu;
    status = enter_gpu(__func__, index + 1, &gpu);
    if (status == SUCCESS) *device = index + 1;
    return status;
}

int nvmlDeviceGetUUID(handle device, char *uuid, unsigned capacity) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    if (strlen(gpu.uuid) >= capacity) return INSUFFICIENT_SIZE;
    strcpy(uuid, gpu.uuid);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(handle device, struct pci_info *info) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    *info = (struct pci_info){0};
    if (sscanf(gpu.bus_id, "%x:%x:%x", &info->domain, &info->bus, &info->device) != 3) return NOT_SUPPORTED;
    strcpy(info->bus_id, gpu.bus_id);
    snprintf(info->short_bus_id, sizeof info->short_bus_id, "%04X:%02X:%02X.0", info->domain & 0xffff, info->bus & 0xff,
             info->device & 0xff);
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, struct process_info *processes) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    unsigned capacity = *count;
    *count = gpu.process_count;
    if (gpu.process_count > capacity) return INSUFFICIENT_SIZE;
    /* All ones means "not MIG". */
    for (unsigned i = 0; i < gpu.process_count; i++)
        processes[i] = (struct process_info){gpu.pids[i], gpu.memory_bytes[i], UINT32_MAX, UINT32_MAX};
    return SUCCESS;
}
