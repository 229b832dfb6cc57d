#include "stream.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "fatal.h"
#include "gpu.h"

struct task {
    struct task *next;
    enum task_kind kind;
    int64_t queued_ns;
    void (*run)(void *);
    _Alignas(16) char argument[];
};

struct stream {
    struct stream *older;
    pthread_mutex_t lock;
    pthread_cond_t task_queued, position_reached, room_made;
    struct task *first, *last;
    uint64_t queued, done;
    uint64_t awaited; /* The first position that a thread waits for. */
    unsigned launches;
    bool destroyed;
};

static struct stream *_Atomic newest, *default_stream;
static unsigned launch_limit = UINT_MAX;

/* On a stream's thread: when the running task began, and between tasks when the last one ended. */
static _Thread_local int64_t stream_time_ns;

int64_t task_start_ns(void) { return stream_time_ns; }

void sleep_task(void *argument) {
    stream_time_ns += later(earlier(*(int64_t *)argument, INT64_MAX - stream_time_ns), 0);
    gpu_sleeps_until(stream_time_ns);
    struct timespec end = {stream_time_ns / 1000000000, stream_time_ns % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {}
}

/* Null once the stream is destroyed and empty. */
static struct task *next_task(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    while (!stream->first && !stream->destroyed) pthread_cond_wait(&stream->task_queued, &stream->lock);
    struct task *task = stream->first;
    if (task) stream->first = task->next;
    pthread_mutex_unlock(&stream->lock);
    return task;
}

static void run_task(struct task *task) {
    stream_time_ns = later(stream_time_ns, task->queued_ns);
    if (task->kind >= TASK_KERNEL) gpu_count_kernels(1, 0);
    task->run(task->argument);
    if (task->kind >= TASK_KERNEL) gpu_count_kernels(-1, -(task->kind == TASK_NCCL_KERNEL));
    if (task->kind != TASK_SLEEP && task->kind != TASK_TIMESTAMP) stream_time_ns = monotonic_ns();
}

static void *run_tasks(void *argument) {
    struct stream *stream = argument;
    pthread_setname_np(pthread_self(), "cuda-stream");
    for (struct task *task; (task = next_task(stream)); free(task)) {
        run_task(task);
        pthread_mutex_lock(&stream->lock);
        if (task->kind >= TASK_COPY && --stream->launches < launch_limit) pthread_cond_broadcast(&stream->room_made);
        if (++stream->done >= stream->awaited) {
            stream->awaited = UINT64_MAX;
            pthread_cond_broadcast(&stream->position_reached);
        }
        pthread_mutex_unlock(&stream->lock);
    }
    return NULL;
}

/* Called for a stream's first task. PyTorch makes streams by the dozen, and uses few. */
static void start_thread(struct stream *stream) {
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_tasks, stream);
    if (error) FATAL("cannot start a stream's thread: %s", strerror(error));
    pthread_detach(thread);
}

struct stream *stream_create(void) {
    gpu();
    struct stream *stream = allocate_or_die(sizeof *stream);
    *stream = (struct stream){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .task_queued = PTHREAD_COND_INITIALIZER,
        .position_reached = PTHREAD_COND_INITIALIZER,
        .room_made = PTHREAD_COND_INITIALIZER,
    };
    while (!atomic_compare_exchange_weak(&newest, &stream->older, stream)) {}
    return stream;
}

static void create_default_stream(void) { default_stream = stream_create(); }

struct stream *stream_of(struct stream *handle) {
    enum { PER_THREAD_HANDLE = 2 };
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if ((uintptr_t)handle > PER_THREAD_HANDLE) return handle;
    pthread_once(&once, create_default_stream);
    return default_stream;
}

void stream_destroy(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    stream->destroyed = true;
    pthread_cond_signal(&stream->task_queued);
    pthread_mutex_unlock(&stream->lock);
}

void stream_enqueue(struct stream *stream, enum task_kind kind, void (*run)(void *), const void *argument,
                    size_t argument_bytes) {
    struct task *task = allocate_or_die(sizeof *task + argument_bytes);
    *task = (struct task){NULL, kind, monotonic_ns(), run};
    memcpy(task->argument, argument, argument_bytes);
    if (kind == TASK_NCCL_KERNEL) gpu_count_kernels(0, 1);

    pthread_mutex_lock(&stream->lock);
    if (stream->destroyed) FATAL("work was queued on a destroyed stream");
    if (stream->first)
        stream->last->next = task;
    else
        stream->first = task;
    stream->last = task;
    stream->launches += kind >= TASK_COPY;
    if (stream->queued++ == 0) start_thread(stream);
    pthread_cond_signal(&stream->task_queued);
    pthread_mutex_unlock(&stream->lock);
}

void streams_limit_launches(unsigned count) { launch_limit = count; }

void stream_wait_for_room(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    while (stream->launches >= launch_limit) pthread_cond_wait(&stream->room_made, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
}

static struct timespec deadline_after(double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t ns = now.tv_nsec + (int64_t)(seconds * 1e9);
    return (struct timespec){now.tv_sec + ns / 1000000000, ns % 1000000000};
}

uint64_t stream_end(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    uint64_t position = stream->queued;
    pthread_mutex_unlock(&stream->lock);
    return position;
}

static bool must_wait(struct stream *stream, uint64_t position) {
    if (stream->done >= position) return false;
    if (position < stream->awaited) stream->awaited = position;
    return true;
}

void stream_wait(struct stream *stream, uint64_t position) {
    pthread_mutex_lock(&stream->lock);
    while (must_wait(stream, position)) pthread_cond_wait(&stream->position_reached, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
}

bool stream_reaches(struct stream *stream, uint64_t position, double timeout_s) {
    struct timespec deadline = deadline_after(timeout_s);
    bool has_time = timeout_s > 0;
    pthread_mutex_lock(&stream->lock);
    while (has_time && must_wait(stream, position))
        has_time = pthread_cond_clockwait(&stream->position_reached, &stream->lock, CLOCK_MONOTONIC, &deadline) == 0;
    bool reached = stream->done >= position;
    pthread_mutex_unlock(&stream->lock);
    return reached;
}

void streams_wait_for_all(void) {
    for (struct stream *stream = newest; stream; stream = stream->older) stream_wait(stream, stream_end(stream));
}
