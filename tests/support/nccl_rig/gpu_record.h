/* What a process publishes about its GPU. cuda/ writes it, and nvml/ reads it from any process.
 *
 * The folder that STAND_IN_MACHINE names holds a file for each GPU: gpu-0, gpu-1 and so on. A process takes the first
 * that is free by locking it, and the lock ends with the process. A GPU keeps its UUID and address when it is reused.
 */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MACHINE_GPUS = 32, FIRST_PCI_BUS = 0xd0, SAMPLE_PERIOD_NS = 250 * 1000 * 1000 };

/* Times are those of CLOCK_MONOTONIC. */
struct usage {
    int64_t counted_until_ns;
    int64_t busy_ns, last_period_busy_ns;
    int64_t sleeps_until_ns;
    int32_t running_kernels;
    int32_t unfinished_nccl_kernels; /* Queued or running. */
};

struct gpu_record {
    _Atomic uint32_t changes; /* Odd while `usage` is being written. */
    int32_t pid, pci_bus;
    uint8_t uuid[16];
    _Atomic uint64_t memory_bytes;
    struct usage usage;
};

static inline int64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t earlier(int64_t a, int64_t b) { return a < b ? a : b; }

static inline const char *machine_folder(void) {
    const char *folder = getenv("STAND_IN_MACHINE");
    return folder && *folder ? folder : NULL;
}

static inline void gpu_path(char path[PATH_MAX], int index) {
    snprintf(path, PATH_MAX, "%s/gpu-%d", machine_folder(), index);
}

/* The UUID is a hash of the machine's folder, and ends in the index. */
static inline void name_gpu(struct gpu_record *record, int index) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char *letter = machine_folder(); *letter; letter++) hash = (hash ^ (uint8_t)*letter) * 0x100000001b3;
    for (int i = 0; i < 15; i++) record->uuid[i] = i < 8 ? (uint8_t)(hash >> 8 * i) : 0;
    record->uuid[15] = (uint8_t)index;
    record->pci_bus = FIRST_PCI_BUS + index;
}

/* Counts the time up to `now_ns`, of which the part before `busy_until_ns` was busy. */
static inline void count_usage(struct usage *usage, int64_t now_ns, int64_t busy_until_ns) {
    int64_t from = usage->counted_until_ns, period = now_ns - now_ns % SAMPLE_PERIOD_NS;
    if (from < period) {
        int64_t last_period = period - SAMPLE_PERIOD_NS;
        int64_t rest = later(earlier(busy_until_ns, period) - later(from, last_period), 0);
        usage->last_period_busy_ns = (from >= last_period ? usage->busy_ns : 0) + rest;
        usage->busy_ns = 0;
        from = period;
    }
    usage->busy_ns += later(earlier(busy_until_ns, now_ns) - from, 0);
    usage->counted_until_ns = now_ns;
}
