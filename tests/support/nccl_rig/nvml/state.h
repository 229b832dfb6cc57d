/* The stand-in's GPUs. Any thread may call these functions.
 *
 * If NVML_STANDIN_STATE names a file, every call reads the GPUs from it afresh, one a line:
 *     GPU-5c1f9a52-0000-0000-0000-000000000000 00000000:3B:00.0 4711 4712/1048576 ecc=2 nvlinks=1101
 * That is the UUID, the PCI bus id, the pids of its compute processes, each perhaps with its bytes, and settings:
 *     xids=13,79           every Xid so far, oldest first
 *     event_types=8        the supported event types; by default, Xids alone
 *     ecc=2                volatile uncorrectable errors
 *     nvlinks=1101         the state of each link, from link 0
 *     sm_mhz= max_sm_mhz= throttle_reasons= pcie_width= max_pcie_width=
 *     used_bytes=1048576   memory in use, by any process
 *     utilization=97       by default, that of its processes that are on the machine of STAND_IN_MACHINE
 *     lost=1               every call about the GPU returns GPU_IS_LOST
 *     block=FUNCTION       that call, or with "all" any but the wait for events, waits until the setting is gone
 *     FUNCTION=999         that call returns this code
 * A reading with no setting is not supported, but for 16 PCIe lanes. A line that starts with "driver" holds the last
 * two settings for the calls that name no GPU.
 *
 * Replace the file by renaming, or a call may see half of it. If a file of the same name plus ".calls" exists, each
 * call about a GPU adds the GPU's index and the function to it, once it has read the state.
 *
 * Without the variable the GPUs are those of STAND_IN_MACHINE (machine.h). Without either there is one GPU, with no
 * processes and no PCI information.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define UNUSED __attribute__((unused))
#define INTERNAL __attribute__((visibility("hidden")))

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT = 10,
    GPU_IS_LOST = 15,
    MEMORY = 20,
    UNKNOWN = 999,
};
enum { MAX_GPUS = 32, MAX_PROCESSES = 256, SETTINGS_BYTES = 2048, POLL_MS = 20 };

/* The GPU's index plus one, so that no handle is null. */
typedef uintptr_t handle;

struct gpu {
    char uuid[96];
    char bus_id[32];
    unsigned process_count;
    unsigned pids[MAX_PROCESSES];
    uint64_t memory_bytes[MAX_PROCESSES];
    /* Each with a space before it. */
    char settings[SETTINGS_BYTES];
};

struct host {
    unsigned gpu_count;
    struct gpu gpus[MAX_GPUS];
    struct gpu driver;
};

INTERNAL int read_host(struct host *host);

/* These begin a call: they read the state, and block or fail as it says. */
INTERNAL int enter_driver(const char *function, struct host *host);
INTERNAL int enter_gpu(const char *function, handle device, struct gpu *gpu);

/* The value, which ends at a space or with the string; or null. */
INTERNAL const char *setting(const struct gpu *gpu, const char *name);
INTERNAL uint64_t number(const struct gpu *gpu, const char *name, uint64_t otherwise);
