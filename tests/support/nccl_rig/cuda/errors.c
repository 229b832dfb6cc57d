/* CUDA's errors: their texts, each thread's last one, and the failure of a kernel. */
#include <stdio.h>

#include "api.h"

static const struct error {
    int status;
    const char *name, *text;
} ERRORS[] = {
    {SUCCESS, "cudaSuccess", "no error"},
    {INVALID_VALUE, "cudaErrorInvalidValue", "invalid argument"},
    {OUT_OF_MEMORY, "cudaErrorMemoryAllocation", "out of memory"},
    {INVALID_DEVICE, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {NO_KERNEL_IMAGE, "cudaErrorNoKernelImageForDevice", "the CUDA stand-in cannot run this kernel"},
    {INVALID_HANDLE, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {ILLEGAL_STATE, "cudaErrorIllegalState", "the operation cannot be performed in the present state"},
    {NOT_READY, "cudaErrorNotReady", "device not ready"},
    {DEVICE_ASSERT, "cudaErrorAssert", "device-side assert triggered"},
    {NOT_SUPPORTED, "cudaErrorNotSupported", "operation not supported"},
    {CAPTURE_UNSUPPORTED, "cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"},
    {CAPTURE_INVALIDATED, "cudaErrorStreamCaptureInvalidated",
     "operation failed due to a previous error during capture"},
    {CAPTURE_MERGE, "cudaErrorStreamCaptureMerge", "operation would result in a merge of separate capture sequences"},
    {CAPTURE_UNMATCHED, "cudaErrorStreamCaptureUnmatched", "capture was not ended in the same stream as it began"},
    {CAPTURE_UNJOINED, "cudaErrorStreamCaptureUnjoined", "capturing stream has unjoined work"},
    {CAPTURE_ISOLATION, "cudaErrorStreamCaptureIsolation", "dependency created on uncaptured work in another stream"},
    {CAPTURED_EVENT, "cudaErrorCapturedEvent",
     "operation not permitted on an event last recorded in a capturing stream"},
    {CAPTURE_WRONG_THREAD, "cudaErrorStreamCaptureWrongThread", "attempt to end a capture from another thread"},
    {-1, "cudaErrorUnknown", "error in the CUDA stand-in"},
};

static _Thread_local int last_error;
static _Atomic int kernel_failure;

int report(int status) {
    if (status != SUCCESS && status != NOT_READY) last_error = status;
    return status;
}

int device_status(void) { return kernel_failure; }

void device_fail(const char *reason) {
    fprintf(stderr, "CUDA stand-in: a kernel failed: %s\n", reason);
    kernel_failure = DEVICE_ASSERT;
}

EXPORTED int cudaPeekAtLastError(void) { return last_error; }

EXPORTED int cudaGetLastError(void) {
    int status = last_error;
    last_error = SUCCESS;
    return status;
}

static const struct error *find_error(int status) {
    const struct error *error = ERRORS;
    while (error->status != status && error->status != -1) error++;
    return error;
}

EXPORTED const char *cudaGetErrorName(int status) { return find_error(status)->name; }
EXPORTED const char *cudaGetErrorString(int status) { return find_error(status)->text; }

EXPORTED int cuGetErrorName(int status, const char **name) {
    *name = cudaGetErrorName(status);
    return SUCCESS;
}

EXPORTED int cuGetErrorString(int status, const char **text) {
    *text = cudaGetErrorString(status);
    return SUCCESS;
}
