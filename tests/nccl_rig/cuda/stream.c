#include "stream.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

#include "fatal.h"

struct task {
    struct task *next;
    void (*run)(void *);
    _Alignas(16) char argument[];
};

struct stream {
    pthread_mutex_t lock;
    pthread_cond_t task_queued, task_done;
    struct task *first, *last;
    uint64_t queued, done;
    bool destroyed;
};

/* Null once the stream is destroyed and empty. */
static struct task *next_task(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    while (!stream->first && !stream->destroyed) pthread_cond_wait(&stream->task_queued, &stream->lock);
    struct task *task = stream->first;
    if (task) stream->first = task->next;
    pthread_mutex_unlock(&stream->lock);
    return task;
}

static void *run_tasks(void *argument) {
    struct stream *stream = argument;
    pthread_setname_np(pthread_self(), "cuda-stream");
    for (struct task *task; (task = next_task(stream));) {
        task->run(task->argument);
        free(task);
        pthread_mutex_lock(&stream->lock);
        stream->done++;
        pthread_cond_broadcast(&stream->task_done);
        pthread_mutex_unlock(&stream->lock);
    }
    return NULL;
}

struct stream *stream_create(void) {
    struct stream *stream = allocate_or_die(sizeof *stream);
    *stream = (struct stream){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .task_queued = PTHREAD_COND_INITIALIZER,
        .task_done = PTHREAD_COND_INITIALIZER,
    };
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_tasks, stream);
    if (error) FATAL("cannot start a stream's thread: %s", strerror(error));
    pthread_detach(thread);
    return stream;
}

void stream_destroy(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    stream->destroyed = true;
    pthread_cond_signal(&stream->task_queued);
    pthread_mutex_unlock(&stream->lock);
}

void stream_enqueue(struct stream *stream, void (*run)(void *), const void *argument, size_t argument_bytes) {
    struct task *task = allocate_or_die(sizeof *task + argument_bytes);
    task->next = NULL;
    task->run = run;
    memcpy(task->argument, argument, argument_bytes);

    pthread_mutex_lock(&stream->lock);
    if (stream->destroyed) FATAL("work was queued on a destroyed stream");
    if (stream->first)
        stream->last->next = task;
    else
        stream->first = task;
    stream->last = task;
    stream->queued++;
    pthread_cond_signal(&stream->task_queued);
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

void stream_wait(struct stream *stream, uint64_t position) {
    pthread_mutex_lock(&stream->lock);
    while (stream->done < position) pthread_cond_wait(&stream->task_done, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
}

bool stream_reaches(struct stream *stream, uint64_t position, double timeout_s) {
    struct timespec deadline = deadline_after(timeout_s);
    bool has_time = timeout_s > 0;
    pthread_mutex_lock(&stream->lock);
    while (stream->done < position && has_time)
        has_time = pthread_cond_clockwait(&stream->task_done, &stream->lock, CLOCK_MONOTONIC, &deadline) == 0;
    bool reached = stream->done >= position;
    pthread_mutex_unlock(&stream->lock);
    return reached;
}
