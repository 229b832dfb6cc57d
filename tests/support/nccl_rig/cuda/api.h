/* What the stand-ins for CUDA's functions share. Each is exported under CUDA's name. On x86-64 a function may ignore
 * trailing arguments, so each declares only those up to the last it uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define EXPORT_AS(name, function) EXPORTED __typeof__(function) name __attribute__((alias(#function)))

/* cudaError_t */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    NO_KERNEL_IMAGE = 209,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    DEVICE_ASSERT = 710,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
    CAPTURE_WRONG_THREAD = 908,
};

/* Returns the status, and keeps a failure for this thread's cudaGetLastError. */
int report(int status);

/* DEVICE_ASSERT once a kernel has failed. As on a GPU, the failure lasts as long as the process. */
int device_status(void);

EXPORTED void device_fail(const char *reason);

static inline int succeed(void) { return SUCCESS; }

static inline int give_zero(int *value) {
    *value = 0;
    return SUCCESS;
}

static inline int give_handle(void **handle) {
    static char object;
    *handle = &object;
    return SUCCESS;
}
