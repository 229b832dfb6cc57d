/* Branches must run side by side, as on a GPU: NCCL's host calls, which raise its Coll events, do not wait for the
 * graph's earlier kernels. */
#include "graph.h"

#include <stdatomic.h>
#include <string.h>

#include "fatal.h"

struct lane {
    struct lane *next;
    const void *key;
    struct stream *stream;
};

struct node {
    struct node *next;
    size_t number;
    struct stream *stream;
    struct node_set dependencies;
    struct event end; /* Of its latest launch. */
    struct event *awaits, *records;
    void (*run)(void *);
    size_t argument_bytes;
    char argument[];
};

struct destructor {
    struct destructor *next;
    void (*function)(void *);
    void *argument;
};

struct graph {
    uint64_t id;
    struct node *first, *last;
    struct lane *lanes;
    struct destructor *destructors;
    struct event end; /* Of its latest launch. */
};

void node_set_add(struct node_set *set, struct node *node) {
    for (size_t i = 0; i < set->count; i++)
        if (set->nodes[i] == node) return;
    if (set->count == MAX_DEPENDENCIES) FATAL("a graph node has more than %d dependencies", MAX_DEPENDENCIES);
    set->nodes[set->count++] = node;
}

struct graph *graph_create(void) {
    static _Atomic uint64_t last_id;
    struct graph *graph = allocate_or_die(sizeof *graph);
    *graph = (struct graph){.id = ++last_id};
    return graph;
}

uint64_t graph_id(const struct graph *graph) { return graph->id; }

static struct stream *stream_for(struct graph *graph, const void *key) {
    for (struct lane *lane = graph->lanes; lane; lane = lane->next)
        if (lane->key == key) return lane->stream;
    struct lane *lane = allocate_or_die(sizeof *lane);
    *lane = (struct lane){graph->lanes, key, stream_create()};
    graph->lanes = lane;
    return lane->stream;
}

static struct node *add_node(struct graph *graph, const void *lane, size_t argument_bytes) {
    struct node *node = allocate_or_die(sizeof *node + argument_bytes);
    *node = (struct node){.stream = stream_for(graph, lane), .argument_bytes = argument_bytes};
    if (graph->last) {
        node->number = graph->last->number + 1;
        graph->last->next = node;
    } else {
        graph->first = node;
    }
    return graph->last = node;
}

struct node *graph_add_task(struct graph *graph, const void *lane, void (*run)(void *), const void *argument,
                            size_t argument_bytes) {
    struct node *node = add_node(graph, lane, argument_bytes);
    node->run = run;
    memcpy(node->argument, argument, argument_bytes);
    return node;
}

struct node *graph_add_wait(struct graph *graph, const void *lane, struct event *event) {
    struct node *node = add_node(graph, lane, 0);
    node->awaits = event;
    return node;
}

struct node *graph_add_record(struct graph *graph, struct event *event) {
    struct node *node = add_node(graph, event, 0);
    node->records = event;
    return node;
}

void graph_order(struct node *first, struct node *then) {
    if (first->number >= then->number) FATAL("a graph node depends on a later one");
    node_set_add(&then->dependencies, first);
}

void graph_add_destructor(struct graph *graph, void (*function)(void *), void *argument) {
    struct destructor *destructor = allocate_or_die(sizeof *destructor);
    *destructor = (struct destructor){graph->destructors, function, argument};
    graph->destructors = destructor;
}

/* Events are read and recorded now, not when their nodes run. That is how NCCL orders eager work after a launch. */
void graph_launch(struct graph *graph, struct stream *stream) {
    event_enqueue_wait(stream, graph->end);
    struct event start = event_at_end(stream);
    for (struct lane *lane = graph->lanes; lane; lane = lane->next) event_enqueue_wait(lane->stream, start);
    for (struct node *node = graph->first; node; node = node->next) {
        for (size_t i = 0; i < node->dependencies.count; i++)
            event_enqueue_wait(node->stream, node->dependencies.nodes[i]->end);
        if (node->awaits) event_enqueue_wait(node->stream, *node->awaits);
        if (node->run) stream_enqueue(node->stream, node->run, node->argument, node->argument_bytes);
        node->end = event_at_end(node->stream);
        if (node->records) *node->records = node->end;
    }
    for (struct lane *lane = graph->lanes; lane; lane = lane->next)
        event_enqueue_wait(stream, event_at_end(lane->stream));
    graph->end = event_at_end(stream);
}

static void destroy_task(void *argument) {
    struct graph *graph = *(struct graph **)argument;
    event_wait(&graph->end);
    for (struct destructor *destructor; (destructor = graph->destructors); free(destructor)) {
        graph->destructors = destructor->next;
        destructor->function(destructor->argument);
    }
    for (struct lane *lane; (lane = graph->lanes); free(lane)) {
        graph->lanes = lane->next;
        stream_destroy(lane->stream);
    }
    for (struct node *node; (node = graph->first); free(node)) graph->first = node->next;
    free(graph);
}

void graph_destroy(struct graph *graph) {
    struct stream *stream = stream_create();
    stream_enqueue(stream, destroy_task, &graph, sizeof graph);
    stream_destroy(stream);
}
