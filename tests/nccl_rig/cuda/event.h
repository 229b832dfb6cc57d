/* A position in a stream, which is what a CUDA event holds outside a capture. */
#pragma once

#include "stream.h"

struct event {
    struct stream *stream; /* Null until the event is recorded, and until then it counts as done. */
    uint64_t position;
};

static inline struct event event_at_end(struct stream *stream) { return (struct event){stream, stream_end(stream)}; }

static inline bool event_is_done(const struct event *event) {
    return !event->stream || stream_reaches(event->stream, event->position, 0);
}

static inline void event_wait(void *argument) {
    const struct event *event = argument;
    if (event->stream) stream_wait(event->stream, event->position);
}

/* Waits on a copy: recording the event again must not move a wait that is already queued. */
static inline void event_enqueue_wait(struct stream *stream, struct event event) {
    if (event.stream != stream && !event_is_done(&event)) stream_enqueue(stream, event_wait, &event, sizeof event);
}
