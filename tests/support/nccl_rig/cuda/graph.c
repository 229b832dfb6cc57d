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
    size_t leading_nodes; /* For graph_leads_to: its nodes with lower numbers lead to the ends. */
};

struct node {
    struct node *next, *previous;
    size_t number;
    struct lane *lane;
    struct node_set dependencies;
    struct mark end; /* Of its latest launch. */
    struct event *awaits, *records;
    enum task_kind kind;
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
    _Atomic int references;
    struct node *first, *last;
    struct lane *lanes;
    struct destructor *destructors;
    struct mark end; /* Of its latest launch. */
};

void node_set_add(struct node_set *set, struct node *node) {
    for (size_t i = 0; i < set->count; i++) {
        if (set->nodes[i]->lane != node->lane) continue;
        if (set->nodes[i]->number < node->number) set->nodes[i] = node;
        return;
    }
    if (set->count == MAX_DEPENDENCIES) FATAL("a graph node has more than %d dependencies", MAX_DEPENDENCIES);
    set->nodes[set->count++] = node;
}

struct graph *graph_create(void) {
    static _Atomic uint64_t last_id;
    struct graph *graph = allocate_or_die(sizeof *graph);
    *graph = (struct graph){.id = ++last_id, .references = 1};
    return graph;
}

struct graph *graph_retain(struct graph *graph) {
    graph->references++;
    return graph;
}

size_t graph_node_count(const struct graph *graph) { return graph->last ? graph->last->number + 1 : 0; }
uint64_t graph_id(const struct graph *graph) { return graph->id; }

static struct lane *lane_for(struct graph *graph, const void *key) {
    for (struct lane *lane = graph->lanes; lane; lane = lane->next)
        if (lane->key == key) return lane;
    struct lane *lane = allocate_or_die(sizeof *lane);
    *lane = (struct lane){graph->lanes, key, stream_create(), 0};
    graph->lanes = lane;
    return lane;
}

static struct node *add_node(struct graph *graph, const void *lane, size_t argument_bytes) {
    struct node *node = allocate_or_die(sizeof *node + argument_bytes);
    *node = (struct node){.previous = graph->last, .lane = lane_for(graph, lane), .argument_bytes = argument_bytes};
    if (graph->last) {
        node->number = graph->last->number + 1;
        graph->last->next = node;
    } else {
        graph->first = node;
    }
    return graph->last = node;
}

struct node *graph_add_task(struct graph *graph, const void *lane, enum task_kind kind, void (*run)(void *),
                            const void *argument, size_t argument_bytes) {
    struct node *node = add_node(graph, lane, argument_bytes);
    node->kind = kind;
    node->run = run;
    memcpy(node->argument, argument, argument_bytes);
    return node;
}

struct node *graph_add_wait(struct graph *graph, const void *lane, struct event *event) {
    struct node *node = add_node(graph, lane, 0);
    node->awaits = event_retain(event);
    return node;
}

struct node *graph_add_record(struct graph *graph, const void *lane, struct event *event) {
    struct node *node = add_node(graph, lane, 0);
    node->records = event_retain(event);
    return node;
}

void graph_order(struct node *first, struct node *then) {
    if (first->number >= then->number) FATAL("a graph node depends on a later one");
    node_set_add(&then->dependencies, first);
}

static void mark_as_leading(const struct node_set *set) {
    for (size_t i = 0; i < set->count; i++) {
        const struct node *node = set->nodes[i];
        if (node->lane->leading_nodes <= node->number) node->lane->leading_nodes = node->number + 1;
    }
}

bool graph_leads_to(struct graph *graph, const struct node_set *ends) {
    for (struct lane *lane = graph->lanes; lane; lane = lane->next) lane->leading_nodes = 0;
    mark_as_leading(ends);
    for (const struct node *node = graph->last; node; node = node->previous) {
        if (node->number < node->lane->leading_nodes)
            mark_as_leading(&node->dependencies);
        else if (node->run)
            return false;
    }
    return true;
}

void graph_add_destructor(struct graph *graph, void (*function)(void *), void *argument) {
    struct destructor *destructor = allocate_or_die(sizeof *destructor);
    *destructor = (struct destructor){graph->destructors, function, argument};
    graph->destructors = destructor;
}

static void do_nothing(void *argument UNUSED) {}

/* Events are read and recorded now, not when their nodes run. That is how NCCL orders eager work after a launch. */
void graph_launch(struct graph *graph, struct stream *stream) {
    stream_wait_for_room(stream);
    mark_enqueue_wait(stream, graph->end);
    struct mark start = mark_at_end(stream);
    for (struct lane *lane = graph->lanes; lane; lane = lane->next) mark_enqueue_wait(lane->stream, start);
    for (struct node *node = graph->first; node; node = node->next) {
        struct stream *own = node->lane->stream;
        for (size_t i = 0; i < node->dependencies.count; i++) mark_enqueue_wait(own, node->dependencies.nodes[i]->end);
        if (node->awaits) mark_enqueue_wait(own, event_mark(node->awaits));
        if (node->run) stream_enqueue(own, node->kind, node->run, node->argument, node->argument_bytes);
        if (node->records) event_record(node->records, own);
        node->end = mark_at_end(own);
    }
    for (struct lane *lane = graph->lanes; lane; lane = lane->next)
        mark_enqueue_wait(stream, mark_at_end(lane->stream));
    /* The whole graph takes one place among the stream's launches. */
    stream_enqueue(stream, TASK_HOST_CALL, do_nothing, "", 0);
    graph->end = mark_at_end(stream);
}

static void destroy_task(void *argument) {
    struct graph *graph = *(struct graph **)argument;
    mark_wait(graph->end);
    for (struct destructor *destructor; (destructor = graph->destructors); free(destructor)) {
        graph->destructors = destructor->next;
        destructor->function(destructor->argument);
    }
    for (struct lane *lane; (lane = graph->lanes); free(lane)) {
        graph->lanes = lane->next;
        stream_destroy(lane->stream);
    }
    for (struct node *node; (node = graph->first); free(node)) {
        graph->first = node->next;
        event_release(node->awaits);
        event_release(node->records);
    }
    free(graph);
}

void graph_destroy(struct graph *graph) {
    if (--graph->references > 0) return;
    struct stream *stream = stream_create();
    stream_enqueue(stream, TASK_HOST_CALL, destroy_task, &graph, sizeof graph);
    stream_destroy(stream);
}
