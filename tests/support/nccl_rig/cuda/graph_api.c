/* CUDA's functions for captures and graphs. A graph's edges carry no data. */
#include "capture.h"
#include "fatal.h"

EXPORTED int cudaThreadExchangeStreamCaptureMode(enum capture_mode *mode) {
    *mode = capture_exchange_mode(*mode);
    return SUCCESS;
}

EXPORTED int cudaStreamBeginCapture(struct stream *handle, enum capture_mode mode) {
    return report(stream_of(handle) == handle ? capture_start(handle, mode) : CAPTURE_UNSUPPORTED);
}

EXPORTED int cudaStreamEndCapture(struct stream *handle, struct graph **graph) {
    return report(capture_finish(handle, graph));
}

EXPORTED int cudaStreamIsCapturing(struct stream *handle, int *status) {
    *status = capture_status(handle);
    return SUCCESS;
}

EXPORTED int cudaStreamGetCaptureInfo(struct stream *handle, int *status, uint64_t *id, struct graph **graph,
                                      struct node ***nodes, void **edges, size_t *node_count) {
    struct frontier *frontier = capture_frontier(handle);
    *status = capture_status(handle);
    if (!frontier) return SUCCESS;
    if (id) *id = frontier->graph_id;
    if (graph) *graph = frontier->graph;
    if (nodes) *nodes = frontier->nodes.nodes;
    if (edges) *edges = NULL;
    if (node_count) *node_count = frontier->nodes.count;
    return SUCCESS;
}

EXPORTED int cudaStreamUpdateCaptureDependencies(struct stream *handle, struct node **nodes, void *edges UNUSED,
                                                 size_t count, unsigned replaces) {
    struct frontier *frontier = capture_frontier(handle);
    if (!frontier) return report(ILLEGAL_STATE);
    if (replaces) frontier->nodes.count = 0;
    for (size_t i = 0; i < count; i++) node_set_add(&frontier->nodes, nodes[i]);
    return SUCCESS;
}

EXPORTED int cudaGraphAddEventRecordNode(struct node **node, struct graph *graph, struct node **dependencies,
                                         size_t count, struct event *event) {
    *node = graph_add_record(graph, event, event);
    for (size_t i = 0; i < count; i++) graph_order(dependencies[i], *node);
    return SUCCESS;
}

EXPORTED int cudaGraphAddDependencies(struct graph *graph UNUSED, struct node **from, struct node **to,
                                      void *edges UNUSED, size_t count) {
    for (size_t i = 0; i < count; i++) graph_order(from[i], to[i]);
    return SUCCESS;
}

EXPORTED int cudaGraphGetNodes(struct graph *graph, struct node **nodes, size_t *count) {
    if (nodes) return report(NOT_SUPPORTED);
    *count = graph_node_count(graph);
    return SUCCESS;
}

EXPORTED int cudaGraphInstantiateWithFlags(struct graph **executable, struct graph *graph) {
    *executable = graph_retain(graph);
    return SUCCESS;
}

EXPORTED int cudaGraphLaunch(struct graph *graph, struct stream *handle) {
    if (capture_frontier(handle)) return report(capture_check_stream(handle));
    graph_launch(graph, stream_of(handle));
    return report(device_status());
}

EXPORTED int cudaGraphDestroy(struct graph *graph) {
    if (!graph) return report(INVALID_VALUE);
    graph_destroy(graph);
    return SUCCESS;
}

EXPORT_AS(cudaGraphExecDestroy, cudaGraphDestroy);

struct user_object {
    _Atomic unsigned references;
    void (*destroy)(void *);
    void *argument;
};

EXPORTED int cudaUserObjectCreate(struct user_object **object, void *argument, void (*destroy)(void *),
                                  unsigned references) {
    *object = allocate_or_die(sizeof **object);
    **object = (struct user_object){references, destroy, argument};
    return SUCCESS;
}

EXPORTED int cudaUserObjectRelease(struct user_object *object, unsigned references) {
    if ((object->references -= references) > 0) return SUCCESS;
    object->destroy(object->argument);
    free(object);
    return SUCCESS;
}

static void release_once(void *object) { cudaUserObjectRelease(object, 1); }

EXPORTED int cudaGraphRetainUserObject(struct graph *graph, struct user_object *object, unsigned references,
                                       unsigned moves) {
    if (!moves) object->references += references;
    while (references-- > 0) graph_add_destructor(graph, release_once, object);
    return SUCCESS;
}
