#include "capture.h"

#include <pthread.h>

#include "fatal.h"

struct member {
    struct member *next;
    struct capture *capture;
    const struct stream *stream;
    struct frontier frontier;
};

struct capture {
    struct capture *next;
    struct graph *graph;
    struct stream *origin;
    enum capture_mode mode;
    pthread_t thread;
    bool invalidated;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct capture *captures;
static struct member *members;
static _Thread_local enum capture_mode thread_mode = MODE_GLOBAL;

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCK_UNTIL_RETURN \
    pthread_mutex_t *held __attribute__((cleanup(unlock))) = &lock; \
    pthread_mutex_lock(held)

static struct member *member_for(const struct stream *stream) {
    struct member *member = members;
    while (member && member->stream != stream) member = member->next;
    return member;
}

/* Null once the capture has ended. */
static struct capture *capture_of(uint64_t id) {
    struct capture *capture = captures;
    while (capture && graph_id(capture->graph) != id) capture = capture->next;
    return capture;
}

static int invalidate(struct capture *capture, int status) {
    if (capture) capture->invalidated = true;
    return status;
}

static struct member *join(const struct stream *stream, struct capture *capture) {
    struct member *member = allocate_or_die(sizeof *member);
    struct frontier frontier = {.graph = capture->graph, .graph_id = graph_id(capture->graph)};
    *member = (struct member){members, capture, stream, frontier};
    return members = member;
}

struct frontier *capture_frontier(const struct stream *stream) {
    LOCK_UNTIL_RETURN;
    struct member *member = member_for(stream);
    return member ? &member->frontier : NULL;
}

int capture_status(const struct stream *stream) {
    enum { NONE, ACTIVE, INVALIDATED };
    LOCK_UNTIL_RETURN;
    struct member *member = member_for(stream);
    return !member ? NONE : member->capture->invalidated ? INVALIDATED : ACTIVE;
}

int capture_start(struct stream *stream, enum capture_mode mode) {
    LOCK_UNTIL_RETURN;
    if (member_for(stream)) return ILLEGAL_STATE;
    struct capture *capture = allocate_or_die(sizeof *capture);
    *capture = (struct capture){captures, graph_create(), stream, mode, pthread_self(), false};
    join(stream, captures = capture);
    return SUCCESS;
}

static void forget(struct capture *capture) {
    for (struct member **link = &members, *member; (member = *link);) {
        if (member->capture == capture) {
            *link = member->next;
            free(member);
        } else {
            link = &member->next;
        }
    }
    struct capture **link = &captures;
    while (*link != capture) link = &(*link)->next;
    *link = capture->next;
    free(capture);
}

int capture_finish(struct stream *stream, struct graph **graph) {
    LOCK_UNTIL_RETURN;
    *graph = NULL;
    struct member *member = member_for(stream);
    if (!member) return ILLEGAL_STATE;
    struct capture *capture = member->capture;
    if (capture->origin != stream) return invalidate(capture, CAPTURE_UNMATCHED);

    int status = SUCCESS;
    if (capture->mode != MODE_RELAXED && !pthread_equal(capture->thread, pthread_self()))
        status = CAPTURE_WRONG_THREAD;
    else if (capture->invalidated)
        status = CAPTURE_INVALIDATED;
    else if (!graph_leads_to(capture->graph, &member->frontier.nodes))
        status = CAPTURE_UNJOINED;

    if (status == SUCCESS)
        *graph = capture->graph;
    else
        graph_destroy(capture->graph);
    forget(capture);
    return status;
}

struct graph *capture_begin(struct stream *stream) {
    if (capture_start(stream, MODE_RELAXED) != SUCCESS) FATAL("the stream is already capturing");
    return capture_frontier(stream)->graph;
}

static struct stream *origin_of(const struct graph *graph) {
    LOCK_UNTIL_RETURN;
    struct capture *capture = capture_of(graph_id(graph));
    return capture ? capture->origin : NULL;
}

void capture_end(struct graph *graph) {
    int status = capture_finish(origin_of(graph), &graph);
    if (status != SUCCESS) FATAL("the capture failed with CUDA error %d", status);
}

static int advance(struct member *member, struct node *node) {
    struct node_set *nodes = &member->frontier.nodes;
    for (size_t i = 0; i < nodes->count; i++) graph_order(nodes->nodes[i], node);
    *nodes = (struct node_set){1, {node}};
    return member->capture->invalidated ? CAPTURE_INVALIDATED : SUCCESS;
}

int capture_or_enqueue(struct stream *stream, enum task_kind kind, void (*run)(void *), const void *argument,
                       size_t argument_bytes) {
    {
        LOCK_UNTIL_RETURN;
        struct member *member = member_for(stream);
        if (member)
            return advance(member, graph_add_task(member->capture->graph, stream, kind, run, argument, argument_bytes));
    }
    stream_wait_for_room(stream);
    stream_enqueue(stream, kind, run, argument, argument_bytes);
    return device_status();
}

int capture_or_record(struct event *event, struct stream *stream, bool external) {
    LOCK_UNTIL_RETURN;
    struct member *member = member_for(stream);
    if (member && member->capture->invalidated) return CAPTURE_INVALIDATED;
    struct frontier **captured = event_captured(event);
    free(*captured);
    *captured = NULL;
    if (member && external) return advance(member, graph_add_record(member->capture->graph, stream, event));
    if (member) {
        *captured = allocate_or_die(sizeof **captured);
        **captured = member->frontier;
    } else {
        event_record(event, stream);
    }
    return SUCCESS;
}

int capture_or_wait(struct stream *stream, struct event *event, bool external) {
    LOCK_UNTIL_RETURN;
    struct member *member = member_for(stream);
    const struct frontier *captured = *event_captured(event);
    if (member && external) return advance(member, graph_add_wait(member->capture->graph, stream, event));
    if (!captured) {
        struct mark mark = event_mark(event);
        if (member) return mark.stream ? invalidate(member->capture, CAPTURE_ISOLATION) : SUCCESS;
        mark_enqueue_wait(stream, mark);
        return SUCCESS;
    }
    struct capture *capture = capture_of(captured->graph_id);
    if (!capture) return invalidate(member ? member->capture : NULL, INVALID_VALUE);
    if (!member) member = join(stream, capture);
    if (member->capture != capture) return invalidate(member->capture, invalidate(capture, CAPTURE_MERGE));
    for (size_t i = 0; i < captured->nodes.count; i++) node_set_add(&member->frontier.nodes, captured->nodes.nodes[i]);
    return capture->invalidated ? CAPTURE_INVALIDATED : SUCCESS;
}

enum capture_mode capture_exchange_mode(enum capture_mode mode) {
    enum capture_mode previous = thread_mode;
    thread_mode = mode;
    return previous;
}

static bool forbids_unsafe_calls(const struct capture *capture) {
    if (thread_mode == MODE_RELAXED) return false;
    if (pthread_equal(capture->thread, pthread_self())) return capture->mode != MODE_RELAXED;
    return thread_mode == MODE_GLOBAL && capture->mode == MODE_GLOBAL;
}

static int check_unsafe_call(void) {
    int status = SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next)
        if (forbids_unsafe_calls(capture)) status = invalidate(capture, CAPTURE_UNSUPPORTED);
    return status;
}

int capture_check_unsafe_call(void) {
    LOCK_UNTIL_RETURN;
    return check_unsafe_call();
}

int capture_check_event(struct event *event) {
    LOCK_UNTIL_RETURN;
    const struct frontier *captured = *event_captured(event);
    return captured ? invalidate(capture_of(captured->graph_id), CAPTURED_EVENT) : check_unsafe_call();
}

int capture_check_stream(const struct stream *stream) {
    LOCK_UNTIL_RETURN;
    struct member *member = member_for(stream);
    return member ? invalidate(member->capture, CAPTURE_UNSUPPORTED) : check_unsafe_call();
}

int capture_check_device(void) {
    LOCK_UNTIL_RETURN;
    for (struct capture *capture = captures; capture; capture = capture->next) capture->invalidated = true;
    return captures ? CAPTURE_UNSUPPORTED : SUCCESS;
}
