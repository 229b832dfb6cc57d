/* CUDA's functions for streams and events. Every stream is non-blocking, and priorities have no effect. */
#include "capture.h"

enum { EXTERNAL = 1 };

EXPORTED int cudaStreamCreate(struct stream **stream) {
    *stream = stream_create();
    return SUCCESS;
}

EXPORT_AS(cudaStreamCreateWithFlags, cudaStreamCreate);
EXPORT_AS(cudaStreamCreateWithPriority, cudaStreamCreate);

EXPORTED int cudaStreamGetPriority(struct stream *handle UNUSED, int *priority) { return give_zero(priority); }

EXPORTED int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return SUCCESS;
}

EXPORTED int cudaStreamDestroy(struct stream *stream) {
    stream_destroy(stream);
    return SUCCESS;
}

static int query(struct mark mark) { return device_status() ?: mark_is_reached(mark) ? SUCCESS : NOT_READY; }

static int synchronize(struct mark mark) {
    mark_wait(mark);
    return device_status();
}

EXPORTED int cudaStreamQuery(struct stream *handle) {
    return report(capture_check_stream(stream_of(handle)) ?: query(mark_at_end(stream_of(handle))));
}

EXPORTED int cudaStreamSynchronize(struct stream *handle) {
    return report(capture_check_stream(stream_of(handle)) ?: synchronize(mark_at_end(stream_of(handle))));
}

EXPORTED int cudaDeviceSynchronize(void) {
    int status = capture_check_device();
    if (status == SUCCESS) streams_wait_for_all();
    return report(status ?: device_status());
}

EXPORTED int cudaStreamWaitEvent(struct stream *handle, struct event *event, unsigned flags) {
    return report(event ? capture_or_wait(stream_of(handle), event, flags & EXTERNAL) : INVALID_HANDLE);
}

EXPORTED int cudaEventCreateWithFlags(struct event **event, unsigned flags) {
    enum { DISABLE_TIMING = 2 };
    *event = event_create(!(flags & DISABLE_TIMING));
    return SUCCESS;
}

EXPORTED int cudaEventCreate(struct event **event) { return cudaEventCreateWithFlags(event, 0); }

EXPORTED int cudaEventDestroy(struct event *event) {
    event_release(event);
    return SUCCESS;
}

EXPORTED int cudaEventRecordWithFlags(struct event *event, struct stream *handle, unsigned flags) {
    return report(event ? capture_or_record(event, stream_of(handle), flags & EXTERNAL) : INVALID_HANDLE);
}

EXPORTED int cudaEventRecord(struct event *event, struct stream *handle) {
    return cudaEventRecordWithFlags(event, handle, 0);
}

static int check_event(struct event *event) { return event ? capture_check_event(event) : INVALID_HANDLE; }

EXPORTED int cudaEventQuery(struct event *event) { return report(check_event(event) ?: query(event_mark(event))); }

EXPORTED int cudaEventSynchronize(struct event *event) {
    return report(check_event(event) ?: synchronize(event_mark(event)));
}

EXPORTED int cudaEventElapsedTime(float *ms, struct event *start, struct event *end) {
    return report(check_event(start) ?: check_event(end) ?: event_elapsed_ms(ms, start, end));
}
