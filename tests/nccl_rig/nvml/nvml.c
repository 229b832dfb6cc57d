/* A libnvidia-ml.so.1 for NCCL and for pynvml.
 *
 * If NVML_STANDIN_STATE names a file, every call reads the GPUs from it afresh, one a line:
 *     GPU-5c1f9a52-0000-0000-0000-000000000000 00000000:3B:00.0 4711 4712
 * That is the UUID, the PCI bus id and the pids of its compute processes. Replace the file by renaming, or a call may
 * see half of it. Without the variable there is one GPU, with no processes and no PCI information.
 */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNUSED __attribute__((unused))

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    UNKNOWN = 999,
};
enum { MAX_GPUS = 32, MAX_PROCESSES = 256 };

/* The GPU's index plus one, so that no handle is null. */
typedef uintptr_t handle;

struct gpu {
    char uuid[96];
    char bus_id[32];
    unsigned process_count;
    unsigned pids[MAX_PROCESSES];
};

struct host {
    unsigned gpu_count;
    struct gpu gpus[MAX_GPUS];
};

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

static bool is_blank(const char *text) { return text[strspn(text, " \t\r\n")] == '\0'; }

static bool parse_gpu(const char *line, struct gpu *gpu) {
    int length;
    if (sscanf(line, "%95s %31s%n", gpu->uuid, gpu->bus_id, &length) != 2) return false;
    gpu->process_count = 0;
    for (line += length; !is_blank(line); line += length) {
        if (gpu->process_count == MAX_PROCESSES) return false;
        if (sscanf(line, "%u%n", &gpu->pids[gpu->process_count++], &length) != 1) return false;
    }
    return true;
}

static int read_host(struct host *host) {
    const char *path = getenv("NVML_STANDIN_STATE");
    if (!path || !*path) {
        host->gpu_count = 1;
        host->gpus[0] = (struct gpu){.uuid = "GPU-00000000-0000-0000-0000-000000000000"};
        return SUCCESS;
    }
    FILE *file = fopen(path, "re");
    if (!file) return DRIVER_NOT_LOADED;

    int status = SUCCESS;
    char *line = NULL;
    size_t capacity = 0;
    host->gpu_count = 0;
    while (status == SUCCESS && getline(&line, &capacity, file) >= 0) {
        if (is_blank(line)) continue;
        if (host->gpu_count == MAX_GPUS || !parse_gpu(line, &host->gpus[host->gpu_count++])) status = UNKNOWN;
    }
    free(line);
    fclose(file);
    return status;
}

static int read_gpu(handle device, struct gpu *gpu) {
    if (device == 0) return INVALID_ARGUMENT;
    struct host host;
    int status = read_host(&host);
    if (status != SUCCESS) return status;
    if (device > host.gpu_count) return GPU_IS_LOST;
    *gpu = host.gpus[device - 1];
    return SUCCESS;
}

int nvmlInit_v2(void) {
    struct host host;
    return read_host(&host);
}

int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags UNUSED) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status UNUSED) { return "error in the NVML stand-in"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    struct host host;
    int status = read_host(&host);
    if (status == SUCCESS) *count = host.gpu_count;
    return status;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *device) {
    unsigned count;
    int status = nvmlDeviceGetCount_v2(&count);
    if (status != SUCCESS) return status;
    if (index >= count) return INVALID_ARGUMENT;
    *device = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetUUID(handle device, char *uuid, unsigned capacity) {
    struct gpu gpu;
    int status = read_gpu(device, &gpu);
    if (status != SUCCESS) return status;
    if (strlen(gpu.uuid) >= capacity) return INSUFFICIENT_SIZE;
    strcpy(uuid, gpu.uuid);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(handle device, struct pci_info *info) {
    struct gpu gpu;
    int status = read_gpu(device, &gpu);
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
    int status = read_gpu(device, &gpu);
    if (status != SUCCESS) return status;
    unsigned capacity = *count;
    *count = gpu.process_count;
    if (gpu.process_count > capacity) return INSUFFICIENT_SIZE;
    /* All ones means "not available" for the memory, and "not MIG" for the instances. */
    for (unsigned i = 0; i < gpu.process_count; i++)
        processes[i] = (struct process_info){gpu.pids[i], UINT64_MAX, UINT32_MAX, UINT32_MAX};
    return SUCCESS;
}

/* The rest is for NCCL's topology search. */

int nvmlDeviceGetHandleByIndex(unsigned index, handle *device) { return nvmlDeviceGetHandleByIndex_v2(index, device); }

/* Always the first GPU: the CUDA stand-in's bus id is in no state file. */
int nvmlDeviceGetHandleByPciBusId(const char *bus_id UNUSED, handle *device) {
    return nvmlDeviceGetHandleByIndex_v2(0, device);
}

int nvmlDeviceGetCudaComputeCapability(handle device UNUSED, int *major, int *minor) {
    *major = 8;
    *minor = 0;
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(handle first UNUSED, handle second UNUSED, int capability UNUSED, int *p2p_status) {
    *p2p_status = 0;
    return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkGeneration(handle device UNUSED, unsigned *generation) {
    *generation = 4;
    return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkWidth(handle device UNUSED, unsigned *lanes) {
    *lanes = 16;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkCapability(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlSystemGetConfComputeSettings(void) { return NOT_SUPPORTED; }
