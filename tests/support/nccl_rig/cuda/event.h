/* CUDA events, outside a capture. Any thread may call these. */
#pragma once

#include "stream.h"

/* A place in a stream. One with no stream counts as reached. */
struct mark {
    struct stream *stream;
    uint64_t position;
};

static inline struct mark mark_at_end(struct stream *stream) { return (struct mark){stream, stream_end(stream)}; }

bool mark_is_reached(struct mark mark);
void mark_wait(struct mark mark);
void mark_enqueue_wait(struct stream *stream, struct mark mark);

struct event;
struct frontier;

/* An event begins with one reference. A graph that uses it holds another. */
struct event *event_create(bool is_timed);
struct event *event_retain(struct event *event);
void event_release(struct event *event);

void event_record(struct event *event, struct stream *stream);

/* Where the event was last recorded. Recording it again does not move a mark that was taken before. */
struct mark event_mark(struct event *event);

/* Returns a CUDA status. */
int event_elapsed_ms(float *ms, struct event *start, struct event *end);

/* For capture.c, under its lock: what the latest record captured, or null. The event frees it. */
struct frontier **event_captured(struct event *event);
