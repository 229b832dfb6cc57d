#include "event.h"

#include <pthread.h>

#include "fatal.h"

/* The time of one record. The event and the queued task each hold a reference. */
struct timestamp {
    _Atomic int references;
    int64_t ns;
};

struct event {
    _Atomic int references;
    bool is_timed;
    struct mark mark;
    struct timestamp *timestamp;
    struct frontier *captured;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool mark_is_reached(struct mark mark) { return !mark.stream || stream_reaches(mark.stream, mark.position, 0); }

void mark_wait(struct mark mark) {
    if (mark.stream) stream_wait(mark.stream, mark.position);
}

static void wait_task(void *mark) { mark_wait(*(struct mark *)mark); }

void mark_enqueue_wait(struct stream *stream, struct mark mark) {
    if (mark.stream != stream && !mark_is_reached(mark))
        stream_enqueue(stream, TASK_WAIT, wait_task, &mark, sizeof mark);
}

static void release_timestamp(struct timestamp *timestamp) {
    if (timestamp && --timestamp->references == 0) free(timestamp);
}

static void timestamp_task(void *argument) {
    struct timestamp *timestamp = *(struct timestamp **)argument;
    timestamp->ns = task_start_ns();
    release_timestamp(timestamp);
}

struct event *event_create(bool is_timed) {
    struct event *event = allocate_or_die(sizeof *event);
    *event = (struct event){.references = 1, .is_timed = is_timed};
    return event;
}

struct event *event_retain(struct event *event) {
    event->references++;
    return event;
}

void event_release(struct event *event) {
    if (!event || --event->references > 0) return;
    release_timestamp(event->timestamp);
    free(event->captured);
    free(event);
}

void event_record(struct event *event, struct stream *stream) {
    pthread_mutex_lock(&lock);
    if (event->is_timed) {
        release_timestamp(event->timestamp);
        event->timestamp = allocate_or_die(sizeof *event->timestamp);
        *event->timestamp = (struct timestamp){.references = 2};
        stream_enqueue(stream, TASK_TIMESTAMP, timestamp_task, &event->timestamp, sizeof event->timestamp);
    }
    event->mark = mark_at_end(stream);
    pthread_mutex_unlock(&lock);
}

struct mark event_mark(struct event *event) {
    pthread_mutex_lock(&lock);
    struct mark mark = event->mark;
    pthread_mutex_unlock(&lock);
    return mark;
}

int event_elapsed_ms(float *ms, struct event *start, struct event *end) {
    int status = SUCCESS;
    pthread_mutex_lock(&lock);
    if (!start->timestamp || !end->timestamp)
        status = INVALID_HANDLE;
    else if (!mark_is_reached(start->mark) || !mark_is_reached(end->mark))
        status = NOT_READY;
    else
        *ms = (float)((double)(end->timestamp->ns - start->timestamp->ns) / 1e6);
    pthread_mutex_unlock(&lock);
    return status;
}

struct frontier **event_captured(struct event *event) { return &event->captured; }
