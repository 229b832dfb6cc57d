/* A barrier that comes before any tensor runs on the device "rank modulo device count". With one GPU that is always
 * right. The stand-in counts several ordinals for its one GPU, so it must name the one that the script uses. */
#include <dlfcn.h>

#include "../cuda/api.h"
#include "../cuda/fatal.h"

#define GUESS_DEVICE "_ZNK4c10d16ProcessGroupNCCL13guessDeviceIdEv"
#define NCCL2_INITIALIZE "_ZN4c10d5nccl216ProcessGroupNCCL17ensureInitializedEN3c106DeviceE"

/* c10::Device */
struct device {
    int8_t type, ordinal;
};

int cudaGetDevice(int *ordinal);
int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active);

EXPORTED int selected_ordinal(void) __asm__(GUESS_DEVICE);
EXPORTED void initialize_on_used_device(void *group, struct device device) __asm__(NCCL2_INITIALIZE);

int selected_ordinal(void) {
    int ordinal;
    cudaGetDevice(&ordinal);
    return ordinal;
}

void initialize_on_used_device(void *group, struct device device) {
    static void (*_Atomic initialize)(void *, struct device);
    if (!initialize) initialize = dlsym(dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD), NCCL2_INITIALIZE);
    if (!initialize) FATAL("PyTorch has no %s", NCCL2_INITIALIZE);
    unsigned flags;
    int is_used = 1;
    if (device.ordinal >= 0) cuDevicePrimaryCtxGetState(device.ordinal, &flags, &is_used);
    if (!is_used) device.ordinal = (int8_t)selected_ordinal();
    initialize(group, device);
}
