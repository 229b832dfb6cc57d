#include "capture.h"

#include <pthread.h>

#include "fatal.h"

struct capturing_stream {
    struct capturing_stream *next;
    const struct stream *stream;
    struct frontier frontier;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct capturing_stream *capturing;

struct frontier *capture_frontier(const struct stream *stream) {
    pthread_mutex_lock(&lock);
    struct capturing_stream *entry = capturing;
    while (entry && entry->stream != stream) entry = entry->next;
    pthread_mutex_unlock(&lock);
    return entry ? &entry->frontier : NULL;
}

static struct frontier *join(const struct stream *stream, struct graph *graph) {
    struct capturing_stream *entry = allocate_or_die(sizeof *entry);
    pthread_mutex_lock(&lock);
    *entry = (struct capturing_stream){capturing, stream, {.graph = graph}};
    capturing = entry;
    pthread_mutex_unlock(&lock);
    return &entry->frontier;
}

struct graph *capture_begin(struct stream *stream) {
    if (capture_frontier(stream)) FATAL("the stream is already capturing");
    return join(stream, graph_create())->graph;
}

void capture_end(struct graph *graph) {
    pthread_mutex_lock(&lock);
    for (struct capturing_stream **link = &capturing, *entry; (entry = *link);) {
        if (entry->frontier.graph == graph) {
            *link = entry->next;
            free(entry);
        } else {
            link = &entry->next;
        }
    }
    pthread_mutex_unlock(&lock);
}

static void advance(struct frontier *frontier, struct node *node) {
    for (size_t i = 0; i < frontier->nodes.count; i++) graph_order(frontier->nodes.nodes[i], node);
    frontier->nodes = (struct node_set){1, {node}};
}

void capture_or_enqueue(struct stream *stream, void (*run)(void *), const void *argument, size_t argument_bytes) {
    struct frontier *frontier = capture_frontier(stream);
    if (frontier)
        advance(frontier, graph_add_task(frontier->graph, stream, run, argument, argument_bytes));
    else
        stream_enqueue(stream, run, argument, argument_bytes);
}

void capture_or_record(struct cuda_event *event, struct stream *stream) {
    struct frontier *frontier = capture_frontier(stream);
    if (frontier)
        event->captured = *frontier;
    else
        *event = (struct cuda_event){.live = event_at_end(stream)};
}

void capture_or_wait(struct stream *stream, struct cuda_event *event, bool external) {
    struct frontier *frontier = capture_frontier(stream);
    if (frontier && external) {
        advance(frontier, graph_add_wait(frontier->graph, stream, &event->live));
    } else if (frontier || event->captured.graph) {
        if (!frontier) frontier = join(stream, event->captured.graph);
        if (frontier->graph != event->captured.graph) FATAL("a capturing stream waits for work outside its graph");
        for (size_t i = 0; i < event->captured.nodes.count; i++)
            node_set_add(&frontier->nodes, event->captured.nodes.nodes[i]);
    } else {
        event_enqueue_wait(stream, event->live);
    }
}
