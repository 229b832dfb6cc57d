/* What NCCL's topology search asks besides. */
#include "state.h"

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *device);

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

int nvmlDeviceGetNvLinkCapability(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlSystemGetConfComputeSettings(void) { return NOT_SUPPORTED; }
