/* Copies and fills. */
#include <string.h>

#include "capture.h"
#include "fatal.h"
#include "memory.h"

int cudaStreamSynchronize(struct stream *handle);

struct copy {
    void *destination;
    const void *source;
    void *staging;
    size_t bytes;
};

static void copy_task(void *argument) {
    struct copy *copy = argument;
    memmove(copy->destination, copy->source, copy->bytes);
    free(copy->staging);
}

/* CUDA is done with pageable memory when it returns, and NCCL relies on that: it passes addresses on its stack. */
EXPORTED int cudaMemcpyAsync(void *destination, const void *source, size_t bytes, int kind, struct stream *handle) {
    enum { DEVICE_TO_DEVICE = 3 };
    struct stream *stream = stream_of(handle);
    struct copy copy = {destination, source, NULL, bytes};
    bool may_be_pageable = kind != DEVICE_TO_DEVICE && !capture_frontier(stream);
    bool waits = may_be_pageable && memory_kind_at(destination) == PAGEABLE;
    if (may_be_pageable && !waits && memory_kind_at(source) == PAGEABLE)
        copy.source = copy.staging = memcpy(allocate_or_die(bytes), source, bytes);
    int status = capture_or_enqueue(stream, TASK_COPY, copy_task, &copy, sizeof copy);
    if (waits) stream_wait(stream, stream_end(stream));
    return report(status);
}

EXPORTED int cudaMemcpy(void *destination, const void *source, size_t bytes, int kind) {
    return cudaMemcpyAsync(destination, source, bytes, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

struct fill {
    void *destination;
    int value;
    size_t bytes;
};

static void fill_task(void *argument) {
    struct fill *fill = argument;
    memset(fill->destination, fill->value, fill->bytes);
}

EXPORTED int cudaMemsetAsync(void *destination, int value, size_t bytes, struct stream *handle) {
    struct fill fill = {destination, value, bytes};
    return report(capture_or_enqueue(stream_of(handle), TASK_COPY, fill_task, &fill, sizeof fill));
}

EXPORTED int cudaMemset(void *destination, int value, size_t bytes) {
    return cudaMemsetAsync(destination, value, bytes, NULL) ?: cudaStreamSynchronize(NULL);
}
