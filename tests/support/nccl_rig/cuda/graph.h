/* A CUDA graph that is its own executable. Use each graph from one thread at a time. Python calls the exported ones. */
#pragma once

#include "event.h"

/* A set holds one node for each lane, and graphs have few lanes. */
enum { MAX_DEPENDENCIES = 32 };

struct graph;
struct node;

struct node_set {
    size_t count;
    struct node *nodes[MAX_DEPENDENCIES];
};

/* Keeps only the later of two nodes in one lane. */
void node_set_add(struct node_set *set, struct node *node);

/* A graph begins with one reference, and `graph_destroy` drops one. */
struct graph *graph_create(void);
struct graph *graph_retain(struct graph *graph);
size_t graph_node_count(const struct graph *graph);
uint64_t graph_id(const struct graph *graph);

/* Nodes that share a `lane`, which is any address, run on one thread in the order in which they were added. */
struct node *graph_add_task(struct graph *graph, const void *lane, enum task_kind kind, void (*run)(void *),
                            const void *argument, size_t argument_bytes);
struct node *graph_add_wait(struct graph *graph, const void *lane, struct event *event);
struct node *graph_add_record(struct graph *graph, const void *lane, struct event *event);

/* `first` must have been added before `then`. */
void graph_order(struct node *first, struct node *then);

/* Whether every task is one of these nodes or comes before one. */
bool graph_leads_to(struct graph *graph, const struct node_set *ends);

void graph_add_destructor(struct graph *graph, void (*function)(void *), void *argument);

/* The graph starts when `stream` reaches its present end, and what is queued there later waits for all of it. */
EXPORTED void graph_launch(struct graph *graph, struct stream *stream);

/* Returns at once. The destructors run on another thread, after the last launch has finished. */
EXPORTED void graph_destroy(struct graph *graph);
