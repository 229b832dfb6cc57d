/* The device. Compute capability 8.0 and no optional features keep NCCL away from NVLS, cuMem and GPUDirect.
 *
 * Every ordinal names the process's one GPU, so that a script may select the device of its local rank. */
#include <string.h>

#include "gpu.h"

enum { ORDINALS = 8, CLOCK_KHZ = 1000 * 1000, MULTIPROCESSORS = 108, OPT_IN_SHARED_BYTES = 166912 };
static const size_t MEMORY_BYTES = 16ul << 30;

static _Thread_local int selected;
static _Atomic unsigned ever_selected;

EXPORTED int cudaGetDeviceCount(int *count) {
    *count = ORDINALS;
    return SUCCESS;
}

EXPORTED int cudaGetDevice(int *ordinal) {
    *ordinal = selected;
    return SUCCESS;
}

EXPORTED int cudaSetDevice(int ordinal) {
    if (ordinal < 0 || ordinal >= ORDINALS) return report(INVALID_DEVICE);
    gpu();
    selected = ordinal;
    ever_selected |= 1u << ordinal;
    return SUCCESS;
}

/* For Python: one, unless the process has selected a higher ordinal. */
EXPORTED int device_ordinals_in_use(void) { return 32 - __builtin_clz(ever_selected | 1); }

EXPORTED int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    *flags = 0;
    *active = ever_selected ? ever_selected >> ordinal & 1 : ordinal == 0;
    return SUCCESS;
}

EXPORTED int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return SUCCESS;
}

EXPORTED int cudaDriverGetVersion(int *version) {
    *version = 13000;
    return SUCCESS;
}

EXPORTED int cudaDeviceGetPCIBusId(char *text, int capacity) {
    snprintf(text, (size_t)capacity, "0000:%02x:00.0", gpu()->pci_bus);
    return SUCCESS;
}

EXPORTED int cuDeviceGetUuid(char uuid[16]) {
    memcpy(uuid, gpu()->uuid, 16);
    return SUCCESS;
}

/* cudaDeviceProp in CUDA 13. That of CUDA 12 is longer, and agrees with it as far as the capability. */
struct device_properties {
    char name[256], uuid[16], unused_0[16];
    uint64_t memory_bytes, shared_bytes_per_block;
    int32_t registers_per_block, warp_size;
    uint64_t pitch;
    int32_t threads_per_block, block_limits[3], grid_limits[3];
    uint64_t constant_bytes;
    int32_t capability_major;
    char unused_1[20];
    int32_t multiprocessors;
    char unused_2[180];
    int32_t pci_bus;
    char unused_3[32];
    int32_t threads_per_multiprocessor;
    char unused_4[64];
    uint64_t opt_in_shared_bytes;
    char unused_5[328];
};
_Static_assert(offsetof(struct device_properties, memory_bytes) == 288, "cudaDeviceProp.totalGlobalMem");
_Static_assert(offsetof(struct device_properties, capability_major) == 360, "cudaDeviceProp.major");
_Static_assert(offsetof(struct device_properties, pci_bus) == 568, "cudaDeviceProp.pciBusID");
_Static_assert(offsetof(struct device_properties, opt_in_shared_bytes) == 672, "cudaDeviceProp.sharedMemPerBlockOptin");
_Static_assert(sizeof(struct device_properties) == 1008, "size of cudaDeviceProp");

EXPORTED int cudaGetDeviceProperties(struct device_properties *properties) {
    *properties = (struct device_properties){
        .name = "CPU stand-in",
        .memory_bytes = MEMORY_BYTES,
        .shared_bytes_per_block = 48 << 10,
        .registers_per_block = 1 << 16,
        .warp_size = 32,
        .threads_per_block = 1024,
        .block_limits = {1024, 1024, 64},
        .grid_limits = {INT32_MAX, UINT16_MAX, UINT16_MAX},
        .capability_major = 8,
        .multiprocessors = MULTIPROCESSORS,
        .pci_bus = gpu()->pci_bus,
        .threads_per_multiprocessor = 2048,
        .opt_in_shared_bytes = OPT_IN_SHARED_BYTES,
    };
    return cuDeviceGetUuid(properties->uuid);
}

EXPORTED int cudaDeviceGetAttribute(int *value, int attribute) {
    enum { CLOCK_RATE = 13, CAPABILITY_MAJOR = 75, OPT_IN_SHARED_MEMORY = 97 };
    switch (attribute) {
    case CLOCK_RATE: *value = CLOCK_KHZ; break;
    case CAPABILITY_MAJOR: *value = 8; break;
    case OPT_IN_SHARED_MEMORY: *value = OPT_IN_SHARED_BYTES; break;
    default: *value = 0;
    }
    return SUCCESS;
}

EXPORTED int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    size_t used = gpu()->memory_bytes;
    *free_bytes = used < MEMORY_BYTES ? MEMORY_BYTES - used : 0;
    *total_bytes = MEMORY_BYTES;
    return SUCCESS;
}

EXPORT_AS(cuCtxGetCurrent, give_handle);
EXPORT_AS(cuCtxSetCurrent, succeed);
EXPORT_AS(cuDeviceGetAttribute, give_zero);
EXPORT_AS(cuDevicePrimaryCtxRetain, give_handle);
EXPORT_AS(cudaDeviceCanAccessPeer, give_zero);
EXPORT_AS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties);
EXPORT_AS(cudaRuntimeGetVersion, cudaDriverGetVersion);
