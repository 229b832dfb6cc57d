/* Stream capture: work and events go to a graph if their stream is capturing, and to the stream if not. Any thread may
 * call these, but one capture belongs to one thread at a time. Python calls the exported ones. */
#pragma once

#include "graph.h"

/* What the next node on a capturing stream will follow. */
struct frontier {
    struct graph *graph;
    struct node_set nodes;
};

struct cuda_event {
    struct event live;
    struct frontier captured; /* Its graph is null unless the latest record was captured. */
};

/* Null unless the stream is capturing. */
struct frontier *capture_frontier(const struct stream *stream);

EXPORTED struct graph *capture_begin(struct stream *stream);

/* Ends the capture on every stream that has joined it. */
EXPORTED void capture_end(struct graph *graph);

void capture_or_enqueue(struct stream *stream, void (*run)(void *), const void *argument, size_t argument_bytes);
void capture_or_record(struct cuda_event *event, struct stream *stream);

/* Waiting for a captured event joins its capture. An `external` wait is for the event as it is at each launch. */
void capture_or_wait(struct stream *stream, struct cuda_event *event, bool external);
