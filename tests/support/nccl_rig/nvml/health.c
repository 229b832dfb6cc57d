/* A GPU's readings: ECC, NVLink, clocks, PCIe, its recovery action, and whether MIG or MPS divides it. */
#include <string.h>

#include "state.h"

enum { UNCORRECTED = 1, VOLATILE = 0, CLOCK_SM = 1, MAX_LINKS = 18, RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT = 1 };
#define UNSET UINT64_MAX

static int read_wide(const char *function, handle device, const char *name, uint64_t otherwise, uint64_t *value) {
    struct gpu gpu;
    int status = enter_gpu(function, device, &gpu);
    if (status != SUCCESS) return status;
    *value = number(&gpu, name, otherwise);
    return *value == UNSET ? NOT_SUPPORTED : SUCCESS;
}

static int read_narrow(const char *function, handle device, const char *name, uint64_t otherwise, unsigned *value) {
    uint64_t wide;
    int status = read_wide(function, device, name, otherwise, &wide);
    if (status == SUCCESS) *value = wide;
    return status;
}

int nvmlDeviceGetTotalEccErrors(handle device, int error_type, int counter_type, uint64_t *count) {
    if (error_type != UNCORRECTED || counter_type != VOLATILE) return NOT_SUPPORTED;
    return read_wide(__func__, device, "ecc", UNSET, count);
}

/* nvmlMemory_v2_t */
struct memory {
    unsigned version;
    uint64_t total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory *memory) {
    return read_wide(__func__, device, "used_bytes", UNSET, &memory->used);
}

int nvmlDeviceGetNvLinkState(handle device, unsigned link, unsigned *active) {
    if (link >= MAX_LINKS) return INVALID_ARGUMENT;
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    const char *links = setting(&gpu, "nvlinks");
    if (!links || link >= strspn(links, "01")) return NOT_SUPPORTED;
    *active = links[link] == '1';
    return SUCCESS;
}

int nvmlDeviceGetClockInfo(handle device, int clock, unsigned *mhz) {
    return clock == CLOCK_SM ? read_narrow(__func__, device, "sm_mhz", UNSET, mhz) : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxClockInfo(handle device, int clock, unsigned *mhz) {
    return clock == CLOCK_SM ? read_narrow(__func__, device, "max_sm_mhz", UNSET, mhz) : NOT_SUPPORTED;
}

int nvmlDeviceGetCurrentClocksEventReasons(handle device, uint64_t *reasons) {
    return read_wide(__func__, device, "throttle_reasons", UNSET, reasons);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(handle device, uint64_t *reasons) {
    return read_wide(__func__, device, "throttle_reasons", UNSET, reasons);
}

int nvmlDeviceGetCurrPcieLinkWidth(handle device, unsigned *lanes) {
    return read_narrow(__func__, device, "pcie_width", 16, lanes);
}

int nvmlDeviceGetMaxPcieLinkWidth(handle device, unsigned *lanes) {
    return read_narrow(__func__, device, "max_pcie_width", 16, lanes);
}

/* mig=1 is MIG mode, and mig=0 a GPU that could be in it. */
int nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending) {
    int status = read_narrow(__func__, device, "mig", UNSET, current);
    if (status == SUCCESS) *pending = *current;
    return status;
}

/* mps=1 makes every compute process a client of MPS. */
int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, void *processes);
int nvmlDeviceGetMPSComputeRunningProcesses_v3(handle device, unsigned *count, void *processes) {
    unsigned mps;
    int status = read_narrow(__func__, device, "mps", 0, &mps);
    if (status != SUCCESS) return status;
    if (mps) return nvmlDeviceGetComputeRunningProcesses_v3(device, count, processes);
    *count = 0;
    return SUCCESS;
}

/* nvmlFieldValue_t */
struct field {
    unsigned id, scope;
    int64_t time_us, latency_us;
    int type, status;
    uint64_t value;
};
_Static_assert(sizeof(struct field) == 40, "nvmlFieldValue_t");

/* recovery=1 is the recovery action, by NVML's number. No other field is supported. */
int nvmlDeviceGetFieldValues(handle device, int count, struct field *fields) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    for (struct field *field = fields; field < fields + count; field++) {
        uint64_t action = field->id == RECOVERY_ACTION_FIELD ? number(&gpu, "recovery", UNSET) : UNSET;
        field->type = UNSIGNED_INT;
        field->status = action == UNSET ? NOT_SUPPORTED : SUCCESS;
        if (action != UNSET) field->value = action;
    }
    return SUCCESS;
}
