/* A CUDA graph that is its own executable. Use each graph from one thread at a time. Python calls the exported ones. */
#pragma once

#include "event.h"

/* NCCL keeps its graphs narrow: a kernel follows at most the last kernel, an event node and a host call. */
enum { MAX_DEPENDENCIES = 16 };

struct graph;
struct node;

struct node_set {
    size_t count;
    struct node *nodes[MAX_DEPENDENCIES];
};

void node_set_add(struct node_set *set, struct node *node);

struct graph *graph_create(void);
uint64_t graph_id(const struct graph *graph);

/* Nodes that share a `lane`, which is any address, run on one thread in the order in which they were added. */
struct node *graph_add_task(struct graph *graph, const void *lane, void (*run)(void *), const void *argument,
                            size_t argument_bytes);
struct node *graph_add_wait(struct graph *graph, const void *lane, struct event *event);
struct node *graph_add_record(struct graph *graph, struct event *event);

/* `first` must have been added before `then`. */
void graph_order(struct node *first, struct node *then);

void graph_add_destructor(struct graph *graph, void (*function)(void *), void *argument);

/* The graph starts when `stream` reaches its present end, and what is queued there later waits for all of it. */
EXPORTED void graph_launch(struct graph *graph, struct stream *stream);

/* Returns at once. The destructors run on another thread, after the last launch has finished. */
EXPORTED void graph_destroy(struct graph *graph);
