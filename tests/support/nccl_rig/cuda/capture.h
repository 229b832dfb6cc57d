/* Stream capture: work and events go to a graph if their stream is capturing, and to the stream if not. Any thread may
 * call these. Those that return an int return a CUDA status, and invalidate the captures whose rules the call broke. */
#pragma once

#include "graph.h"

/* cudaStreamCaptureMode */
enum capture_mode { MODE_GLOBAL = 0, MODE_THREAD_LOCAL = 1, MODE_RELAXED = 2 };

/* What the next node on a capturing stream will follow. */
struct frontier {
    struct graph *graph;
    uint64_t graph_id;
    struct node_set nodes;
};

/* Null unless the stream is capturing. */
struct frontier *capture_frontier(const struct stream *stream);

/* Returns a cudaStreamCaptureStatus. */
int capture_status(const struct stream *stream);

int capture_start(struct stream *stream, enum capture_mode mode);

/* Ends the capture on every stream that has joined it. */
int capture_finish(struct stream *stream, struct graph **graph);

/* For Python: the last two, in relaxed mode. A failure stops the process. */
EXPORTED struct graph *capture_begin(struct stream *stream);
EXPORTED void capture_end(struct graph *graph);

int capture_or_enqueue(struct stream *stream, enum task_kind kind, void (*run)(void *), const void *argument,
                       size_t argument_bytes);

/* An `external` record or wait is a node of its own, which uses the event as it is at each launch. Any other wait for a
 * captured event joins its capture. */
int capture_or_record(struct event *event, struct stream *stream, bool external);
int capture_or_wait(struct stream *stream, struct event *event, bool external);

enum capture_mode capture_exchange_mode(enum capture_mode mode);

/* For a call that CUDA counts as potentially unsafe. The modes of the thread and of each capture decide. */
int capture_check_unsafe_call(void);

/* For asking about, or waiting for, work. That is unsafe, and in every mode it is an error if the work is captured. */
int capture_check_event(struct event *event);
int capture_check_stream(const struct stream *stream);
int capture_check_device(void);
